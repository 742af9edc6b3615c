"""Tables, figures and the report, from stored runs and verdicts.

Internal: the supported way in is `fedbound.report`.
"""
