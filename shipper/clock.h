// Times and durations are microseconds. Deadlines use the monotonic clock, commit times the Unix epoch.
#pragma once

#include <stdint.h>

typedef int64_t Micros;

// A position in WAL, which is the database's own clock.
typedef uint64_t Lsn;

#define MILLISECOND ((Micros)1000)
#define SECOND (1000 * MILLISECOND)
#define MINUTE (60 * SECOND)
#define HOUR (60 * MINUTE)
#define DAY (24 * HOUR)
#define NEVER INT64_MAX
