// Keeps connection strings out of every message.
//
// Hiding the password is not enough. In a mistyped string libpq takes a piece of it for something else: a slash in a
// URI's password makes a port of its start, and "user= password=x" names a user "password=x". So no part is repeated.
#pragma once

#include "error.h"

// Refuses what libpq cannot parse, and what it has surely misread.
bool dsn_check(const char *dsn, GError **error);

// Whether text that was given for something else looks like a connection string.
bool dsn_resembles(const char *text);

// A message of libpq or of the server, with each value of a checked `dsn` replaced by its keyword, as in "<host>".
// The caller frees it.
char *dsn_conceal(const char *dsn, const char *message);
