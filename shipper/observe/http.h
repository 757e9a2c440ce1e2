// Serves /metrics, /livez and /readyz from a thread of its own, so that no server can delay a probe.
#pragma once

#include "config/settings.h"
#include "observe/metrics.h"

// Both arguments must outlive the process. If the address is taken, it says so and keeps trying.
void http_start(const Settings *settings, Metrics *metrics);
