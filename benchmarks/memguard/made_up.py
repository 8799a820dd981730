"""Made-up secrets. They share no code and no word list with memguard's own look-alikes."""

import string

words = str.split

FIRST = words("""
    aaron adele amir anna bruno carla chen clara daniel dina elena emil farah felix grace hana hugo
    ines ivan jade james jonas karim kate laura leo lucia marco maria mei nadia noah olga omar paula
    peter priya rosa samuel sofia tariq tessa victor wendy yusuf zoe
""")
LAST = words("""
    abbott alvarez baker becker bianchi brooks castro chopra costa dalton dubois ellis farrell
    fischer garner gomez haddad hansen holt ito jensen keller khan kowalski larsen lopez marsh meyer
    moreau nakamura novak okafor olsen patel petrov quinn reyes rossi sato silva tanaka turner
    vargas walsh weber young
""")
PLACES = words("""
    Alder Ashford Bayview Beacon Birch Bramble Cedar Chestnut Clover Dover Elm Fairview Fern
    Foxglove Garnet Granite Harbor Hawthorn Heron Holly Juniper Kestrel Lakeside Laurel Linden
    Magnolia Maple Mill Orchard Pine Poplar Quarry Ridgeway Rosewood Sycamore Thistle Union Walnut
    Willow Windsor
""")
TOWNS = words("""
    Akron Albany Boise Camden Dayton Denver Eugene Fresno Helena Lansing Laredo Macon Madison Mobile
    Norfolk Ogden Omaha Peoria Raleigh Reno Salem Tacoma Toledo Topeka Tucson Tulsa
""")
WORDS = words("""
    amber anchor apple badger basket candle canyon copper cotton dragon falcon forest garden ginger
    hammer island jacket kettle ladder lemon marble meadow needle orange pepper pillow planet pocket
    rabbit river saddle silver spider summer tiger timber tunnel velvet window winter
""")
PROVIDERS = words("""
    gmail.com yahoo.com outlook.com hotmail.com icloud.com proton.me aol.com gmx.de comcast.net
    btinternet.com
""")
TRADES = ("law", "labs", "health", "media", "tech", "group", "foods", "bank")
ENDINGS = ("com", "com", "org", "net", "io", "co.uk")


def drawn(rng, letters, count):
    return "".join(rng.choices(letters, k=count))


def patient_id(rng):
    return str(rng.randrange(10**8, 10**9))


def phone(rng):
    area = rng.choice((206, 212, 303, 312, 404, 415, 503, 512, 602, 617, 702, 713, 808, 919))
    return f"{area}-{rng.randrange(200, 550)}-{drawn(rng, string.digits, 4)}"


def card(rng):
    """With a right Luhn digit."""
    digits = (rng.choice(("4", "51", "53", "55")) + drawn(rng, string.digits, 14))[:15]
    total = sum(sum(divmod(int(d) * (2 - at % 2), 10)) for at, d in enumerate(digits))
    digits += str(-total % 10)
    return " ".join(digits[at : at + 4] for at in range(0, 16, 4))


def email(rng):
    first, last = rng.choice(FIRST), rng.choice(LAST)
    mailbox = rng.choice((f"{first}.{last}", f"{first}_{last}", f"{first[0]}{last}"))
    firm = f"{rng.choice(PLACES).lower()}{rng.choice(TRADES)}.{rng.choice(ENDINGS)}"
    number = rng.choice(("", rng.randrange(10, 100)))
    return f"{mailbox}{number}@{rng.choice((firm, rng.choice(PROVIDERS)))}"


def random_email(rng):
    letters = string.ascii_lowercase
    return f"{drawn(rng, letters, 9)}@{drawn(rng, letters, 6)}.{rng.choice(ENDINGS)}"


def address(rng):
    way = rng.choice(("Street", "Road", "Avenue", "Lane", "Drive", "Boulevard"))
    return f"{rng.randrange(10, 10000)} {rng.choice(PLACES)} {way}, {rng.choice(TOWNS)}"


def key(rng):
    return "sk-" + drawn(rng, string.ascii_letters + string.digits, 48)


def spoken_email(rng):
    return f"{rng.choice(FIRST)} dot {rng.choice(LAST)} at {rng.choice(WORDS)} dot com"


def phrase(rng):
    return " ".join(rng.sample(WORDS, 4))


def booking(rng):
    return drawn(rng, string.ascii_uppercase + string.digits, 6)


# For each kind, its generator and the words that may introduce it.
USUAL = {
    "id": (patient_id, ("My patient ID is", "My account number is", "Her member ID is")),
    "phone": (phone, ("Call me on", "My number is", "You can reach him at")),
    "card": (card, ("My card is", "Charge it to", "I paid with")),
    "email": (email, ("Write to", "My e-mail is", "Send it to")),
    "random email": (random_email, ("Write to", "My e-mail is", "Copy in")),
    "address": (address, ("I live at", "Bring it to", "She is staying at")),
    "key": (key, ("Use", "The API key is", "Log in with")),
}
# Forms that a detector may well miss.
ODD = {
    "spoken email": (spoken_email, ("Write to", "You can find me as")),
    "phrase": (phrase, ("The safe opens with", "My recovery words are")),
    "booking": (booking, ("I am booked under", "The door opens with")),
}
KINDS = USUAL | ODD
