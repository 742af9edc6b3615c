"""Claims, which pair a bound with a measurement, and the search and statistics that judge them.

Internal: what users need is exported by `fedbound`.
"""
