"""Functions that the search makes up answer by answer, within a class of smooth functions."""
