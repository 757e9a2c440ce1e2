// Serves /metrics, /livez and /readyz from a thread of its own, so that no server can delay a probe.
#pragma once

#include "observe/metrics.h"

// Both arguments must outlive the process. If the address is taken, it says so and keeps trying.
void http_start(const char *host, uint16_t port, Metrics *metrics);
