"""Common names and words, from which look-alikes are made."""


def _listed(words: str) -> tuple[str, ...]:
    return tuple(words.split())


GIVEN = _listed(
    """aaron abdul abigail adam adrian ahmed aisha alan albert alejandro alex alexander alice alicia
    alison amanda amber amelia amina amir amy ana andre andrea andrew angela anita anna anne anthony
    antonio arjun arthur ashley astrid barbara beatriz ben benjamin bernard beth bianca boris
    brandon brenda brian bruce bruno camila carl carla carlos carmen carol caroline catherine
    cecilia charles charlotte chiara chloe chris christina christopher claire clara claudia colin
    connor craig cynthia daniel daniela darius david deborah deepak denise dennis derek diana diego
    dmitri donna dorothy douglas dylan edward elena elias elizabeth ella ellen emeka emily emma eric
    erik erin esther ethan eva evelyn farah fatima felix fernando fiona florence francesca francis
    frederick gabriel gabriela gary george gerald giulia gloria gordon graham gregory hannah hans
    harold harry hassan heather hector helen henry hiroshi hugo ian ibrahim igor imran ines ingrid
    irene isaac isabel ivan jack jacob jacqueline jamal james jane janet jasmine jason javier jean
    jeffrey jennifer jeremy jessica joan joanna joel john jonas jonathan jorge jose joseph joshua
    joyce juan judith julia julian julie justin karen karim kate katherine keith kelly kenji kenneth
    kevin kimberly kofi kyle lars laura lauren layla leah lena leo leonard liam linda lisa lorenzo
    louis louise lucas lucia lucy luis luke magnus malik manuel marco marcus margaret maria marie
    marta martha martin mary mateo matthew maya megan mei melissa michael michelle miguel mila
    miriam mohammed monica nadia nancy naomi natalia natalie nathan neil nicholas nicole nikolai
    nina noah nora olga oliver olivia omar oscar owen pablo pamela patricia patrick paul paula pedro
    peter philip pierre priya rachel rafael rahul ralph raymond rebecca ricardo richard rita robert
    roger ronald rosa roy russell ruth ryan sam samantha samir samuel sandra sanjay sara sarah scott
    sean sebastian sergei sharon simon sofia sophie stefan stella stephanie stephen steven susan
    sven sylvia tanya tariq teresa theo thomas timothy tina tom tomas tyler valerie vanessa vera
    veronica victor victoria vincent walter wei wendy william yasmin yuki yusuf zachary zainab
    zoe"""
)
FAMILY = _listed(
    """abbott adams adeyemi aguilar ahmad alvarez andersen anderson armstrong arnold atkinson bailey
    baker banerjee barker barnes bauer becker bennett berg bergstrom bianchi bishop blake bowen boyd
    bradley brennan brooks bryant burke burns butler byrne caldwell campbell carlson carpenter
    carter castillo castro chambers chan chandler chapman chavez chen cho choi clark cohen coleman
    collins conti cooper costa cox crawford cruz cunningham curtis dalton das davies davis dawson
    delgado desai diallo diaz dixon doyle dubois duncan dunn edwards elliott ellis eriksen evans
    farrell ferguson fernandez ferrari ferreira fischer fisher fitzgerald fleming fletcher flores
    foster fowler fraser freeman fuller gallagher garcia gardner gibson gomez gonzalez goodwin
    greene griffin gupta gutierrez haddad hamilton hansen harper harris harrison hartmann hawkins
    hayes henderson hernandez herrera hoffman holmes holt hopkins horvath howard huang hudson hughes
    hussain ito ivanov jackson jacobs jansen jenkins jensen jimenez johansson johnson jones kang
    kapoor kaplan kaur keller kennedy khan kim klein koch kovacs kowalski kramer kumar lambert
    larsen laurent lawrence lawson lee lehmann lewis lim lin lindqvist liu lloyd lopez lynch
    macdonald malone marino marshall martinez mason matthews medina mehta mendoza mensah meyer
    miller mitchell molina moore morales moreau moreno morgan morris morrison mueller murphy murray
    myers nakamura navarro nelson newman nguyen nichols nielsen nolan novak nowak okafor oliveira
    olsen ortega ortiz osborne owens palmer parker patel patterson payne pearson pereira perez
    perkins perry petersen peterson petrov phillips popescu porter powell quinn rahman ramirez ramos
    rao reddy reed reid reyes reynolds ricci richards richardson richter riley rivera roberts
    robertson robinson rodriguez rogers romano romero ross rossi ruiz russo sanchez sanders santos
    sato saunders schmidt schneider schultz schwartz shah sharma shaw silva simmons simpson singh
    smith snyder soto spencer stevens stewart sullivan sutton suzuki takahashi tan tanaka taylor
    thompson thornton torres tran tucker turner vargas vasquez vega vogel wagner walker wallace
    walsh wang warren watanabe watkins watson weaver webb weber webster wheeler whitaker williams
    wilson wong wright wu yamamoto yang yilmaz zhang zhou zimmerman"""
)
STREETS = _listed(
    """abbey acacia albion alder alma ash aspen beacon beech belmont birch bramble bridge brook
    cambridge canal castle cedar chapel cherry chestnut church clarence clifton clover college
    cypress dogwood elm fairview fern forest franklin garden glen granite grange harbor hawthorn
    hazel hickory highland hillcrest holly ivy jefferson juniper king lake lakeview larch laurel
    liberty lincoln linden locust madison magnolia main manor maple market mill monroe mulberry
    myrtle oak oakwood orchard oxford pine pleasant poplar priory prospect quarry queen railway
    rectory river riverside rosewood rowan school sherwood spring spruce stanley station summit
    sunset sycamore union valley vine walnut warwick washington water wellington willow windsor
    woodland york"""
)
TOWNS = _listed(
    """albany arlington ashford ashland auburn aurora austin bath bedford belfast boise bolton
    boston bradford brighton bristol burlington camden canton cardiff carlisle chester clayton
    cleveland clinton columbus concord coventry dallas danville dayton denver derby dover dublin
    dundee durham easton exeter fairfield fresno georgetown glasgow glendale greenville halifax
    hampton hartford houston ipswich kingston lancaster leeds leicester lexington luton manchester
    marion medford memphis milford milton newark newport norwich oakland omaha orlando perth phoenix
    plymouth portland preston raleigh reading reno richmond rochester salem seattle sheffield
    springfield stafford swindon tacoma tampa toledo trenton tucson tulsa wakefield weston wichita
    winchester"""
)
STATES = _listed(
    """AK AL AR AZ CA CO CT DE FL GA HI IA ID IL IN KS KY LA MA MD ME MI MN MO MS MT NC ND NE NH NJ
    NM NV NY OH OK OR PA RI SC SD TN TX UT VA VT WA WI WV WY"""
)
WORDS = _listed(
    """acorn anchor apple arrow atlas autumn badger bamboo banana basket battery bay bear bell berry
    bird biscuit black blossom blue bottle breeze bright bronze butter button cactus camera candle
    canyon carbon carpet cat chocolate cinnamon city cloud coast cobalt coffee comet compass cookie
    copper coral cotton crimson crystal dancer data dawn delta desert diamond digital dog dolphin
    dragon dream eagle earth echo ember engine falcon feather field fire flower football fox frost
    galaxy ginger glacier global gold golden guitar hammer happy harvest hawk health honey horizon
    horse house hunter ice iron island jade jungle kettle kitten ladder lantern leaf lemon light
    lighthouse lion lotus lucky lunar mango marble media melody metro mint mirror monkey moon
    morning mountain music net night north nova ocean olive onyx orange orbit otter owl panda paper
    pearl pebble pencil penguin pepper piano pilot pixel planet plum polar prime puzzle purple
    quartz quiet rabbit rain rainbow raven red ribbon robin rocket ruby saffron sailor sand shadow
    silver sky snow solar spark sparrow star steel stone storm strawberry sugar summer sun sunflower
    sunshine swift systems table tech thunder tiger timber tomato tower travel tulip turtle umbrella
    urban velvet violet wave whisper white window winter wizard wolf wood works world yellow zebra
    zen"""
)
# In the order of the year. A name that two languages share is read as the earlier one's.
MONTHS = {
    "en": _listed(
        "january february march april may june july august september october november december"
    ),
    "de": _listed(
        "januar februar märz april mai juni juli august september oktober november dezember"
    ),
    "fr": _listed(
        "janvier février mars avril mai juin juillet août septembre octobre novembre décembre"
    ),
    "es": _listed(
        "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre"
    ),
    "pt": _listed(
        "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro dezembro"
    ),
    "it": _listed(
        """gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre
        dicembre"""
    ),
    "nl": _listed(
        "januari februari maart april mei juni juli augustus september oktober november december"
    ),
}
