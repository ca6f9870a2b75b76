// An operation's options are one list of `OPTION(type, name)`. Its struct follows from the list, and so does
// the reading of Python's keywords, which have the same names. An option that is left out is
// value-initialised.
#pragma once

#define FOVEAL_DECLARE_OPTION(type, name) type name{};
