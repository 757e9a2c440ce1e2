// Finds variables that were meant for an option and would be ignored.
//
// The shipper shares its environment with the application and with Kubernetes, so an unknown OUTBOX_ variable is no
// error in itself. One is refused if it is a letter or two from an option's variable, as OUTBOX_RETENSION is; or if it
// adds a word to one, as OUTBOX_RETENTION_DAYS does, while that option has no value.
#pragma once

#include "error.h"

// `known` has every option's variable, and `unset` those of the options that take a value and were given none.
bool spelling_check_environment(const char *const *known, const char *const *unset, GError **error);
