"""PII and credentials in text: `detectors` finds them, and `spellings` finds known ones again."""
