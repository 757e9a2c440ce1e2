// One function per command. Results go to standard output; a failure is returned for main to log.
#pragma once

#include "cmd/print.h"
#include "leader/health.h"

// How long a statement of a command that an operator runs may take.
#define COMMAND_TIMEOUT (10 * MINUTE)

#define DLQ_OPERANDS "list | show ID | retry (ID... | --all) | discard ID..."

bool command_init(const Settings *settings, GError **error);
bool command_run(const Settings *settings, GError **error);
bool command_check(const Settings *settings, GError **error);
bool command_status(const Settings *settings, GError **error);
bool command_tail(const Settings *settings, GError **error);
bool command_dlq(const Settings *settings, GError **error);
bool command_maintain(const Settings *settings, GError **error);
bool command_drop(const Settings *settings, GError **error);

// Connects to a database that init has set up.
Db *command_connect(const Settings *settings, Micros timeout, GError **error);

// Whether --source or its variable was given, as opposed to left at its default.
bool command_names_source(void);
