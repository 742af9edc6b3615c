"""The protocol, its problems, its measurements and the run folder. It knows no bound.

Internal: the supported way in is `fedbound.run`.
"""
