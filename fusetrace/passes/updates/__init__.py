"""The pass that decides how each scatter is done: in place, as part of a new array, or as a gather."""
