// `maintain`: one pass of upkeep, for cron or for a role that owns more than the shipper's does.
#include "cmd/commands.h"
#include "upkeep/upkeep.h"

bool command_maintain(const Settings *settings, GError **error)
{
    return upkeep_pass(settings, error);
}
