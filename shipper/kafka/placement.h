// Chooses the client for a round. It does no I/O.
#pragma once

#include "kafka/pool.h"

// NULL if the partition has to wait.
Member *placement_choose(Pool *pool, const Partition *partition, const Broker *broker, Need need, Micros now);
