#include "kafka/properties.h"

#include <ini.h>

#include "config/text.h"

#define VARIABLE_PREFIX "OUTBOX_KAFKA_"

static const char *const defaults[][2] = {
    {"client.id", "outbox-shipper"},
    {"acks", "all"},
    {"enable.idempotence", "true"},
    {"max.in.flight", "5"},
    {"message.timeout.ms", "0"},
    {"allow.auto.create.topics", "false"},
    {"message.max.bytes", "18000000"}, // above our own limit, so that the broker is the judge
    {"linger.ms", "1"},
    {"socket.nagle.disable", "true"},
    {"socket.keepalive.enable", "true"},
    {"socket.timeout.ms", "15000"},
    {"socket.connection.setup.timeout.ms", "10000"},
    {"reconnect.backoff.max.ms", "1000"},
    {"topic.metadata.propagation.max.ms", "3000"},
    {"log_level", "1"}, // what matters also arrives as an error event
};

// An allow-list, because aliases and new releases would get past a list of the harmful ones.
static const char *const allowed[] = {
    "ssl.*",
    "sasl.*",
    "https.*",
    "security.protocol",
    "enable.ssl.certificate.verification",
    "enable.sasl.oauthbearer.unsecure.jwt",
    "bootstrap.servers",
    "metadata.broker.list",
    "client.*",
    "compression.*",
    "socket.*",
    "broker.address.*",
    "reconnect.backoff.*",
    "retry.backoff.*",
    "connections.max.idle.ms",
    "request.timeout.ms",
    "metadata.max.age.ms",
    "allow.auto.create.topics",
    "message.max.bytes",
    "linger.ms",
    "batch.size",
    "batch.num.messages",
    "enable.metrics.push",
    "debug",
    "log_level",
    NULL,
};

// They only repeat what is set anyway, as files written for other producers often do.
static const char *const redundant[] = {
    "acks=all",
    "acks=-1",
    "request.required.acks=all",
    "request.required.acks=-1",
    "enable.idempotence=true",
    "max.in.flight=5",
    "max.in.flight.requests.per.connection=5",
    NULL,
};

// Settings of consumers and of a schema registry, which a file that serves every client of a cluster has too.
static const char *const ignored[] = {
    "group.*",
    "session.timeout.ms",
    "heartbeat.interval.ms",
    "max.poll.*",
    "auto.offset.reset",
    "auto.commit.*",
    "enable.auto.*",
    "enable.partition.eof",
    "partition.assignment.strategy",
    "isolation.level",
    "fetch.*",
    "max.partition.fetch.bytes",
    "queued.*",
    "check.crcs",
    "schema.registry.*",
    "basic.auth.*",
    NULL,
};

static const char *const credential_files[] = {"ssl.ca.location", "ssl.certificate.location", "ssl.key.location",
                                               "ssl.keystore.location", "ssl.crl.location"};

static bool matches_any(const char *const *patterns, const char *name)
{
    while (*patterns && !g_pattern_match_simple(*patterns, name))
        patterns++;
    return *patterns != NULL;
}

static bool set_property(rd_kafka_conf_t *conf, const char *name, const char *value, GError **error)
{
    char reason[512];
    const char *bare_name = g_str_has_prefix(name, "topic.") ? name + strlen("topic.") : name;
    g_autofree char *assignment = g_strconcat(bare_name, "=", value, NULL);
    if (matches_any(ignored, bare_name))
        return true;
    if (!matches_any(allowed, bare_name) && !g_strv_contains(redundant, assignment))
        return FAIL(error, ERROR_SETTINGS,
                    "Kafka property %s is refused: it is unknown to librdkafka's producer, or could weaken delivery or "
                    "order; remove it (docs/configuration.md lists those allowed)",
                    name);
    if (rd_kafka_conf_set(conf, name, value, reason, sizeof reason) != RD_KAFKA_CONF_OK)
        return FAIL(error, ERROR_SETTINGS, "Kafka property %s: %s", name, reason);
    return true;
}

typedef struct {
    rd_kafka_conf_t *conf;
    GError *error;
} FileReader;

static int on_file_property(void *data, G_GNUC_UNUSED const char *section, const char *name, const char *value)
{
    FileReader *reader = data;
    // Java lets a space stand for the sign, and then what is taken for the name may hold a secret.
    return !strpbrk(name, " \t") && set_property(reader->conf, name, value, &reader->error);
}

static bool load_file(rd_kafka_conf_t *conf, const char *path, GError **error)
{
    g_autofree char *contents = text_file_read(path, error);
    if (!contents)
        return false;
    if (!strchr(contents, '\n'))
        g_strdelimit(contents, "\r", '\n');
    // Passwords hold ; and #, certificates are long, and an indented line is a property like any other.
    ini_allow_inline_comments = false;
    ini_allow_multiline = false;
    ini_stop_on_first_error = true;
    ini_max_line = TEXT_FILE_LIMIT + 3;
    FileReader reader = {.conf = conf};
    int line = ini_parse_string(contents, on_file_property, &reader);
    if (reader.error) {
        g_propagate_prefixed_error(error, reader.error, "%s, line %d: ", path, line);
        return false;
    }
    return line == 0 || FAIL(error, ERROR_SETTINGS, "%s, line %d: write a property as NAME=VALUE", path, line);
}

static bool load_environment(rd_kafka_conf_t *conf, GError **error)
{
    g_auto(GStrv) variables = g_listenv();
    for (char **variable = variables; *variable; variable++) {
        if (!g_str_has_prefix(*variable, VARIABLE_PREFIX) || environment_is_service_link(*variable))
            continue;
        if (g_str_has_suffix(*variable + strlen(VARIABLE_PREFIX), "_FILE"))
            *strrchr(*variable, '_') = '\0';
        g_autofree char *name = g_strdelimit(g_ascii_strdown(*variable + strlen(VARIABLE_PREFIX), -1), "_", '.');
        g_autofree char *value = NULL;
        if (!environment_read(*variable, &value, error))
            return false;
        if (value && !set_property(conf, g_str_equal(name, "log.level") ? "log_level" : name, value, error)) {
            g_prefix_error(error, "%s: ", *variable);
            return false;
        }
    }
    return true;
}

// The caller frees the value, which is empty if the property is unset.
static char *get_property(const rd_kafka_conf_t *conf, const char *name)
{
    size_t size = 0;
    rd_kafka_conf_get(conf, name, NULL, &size);
    char *value = g_malloc0(size + 1);
    rd_kafka_conf_get(conf, name, value, &size);
    return value;
}

static bool property_is(const rd_kafka_conf_t *conf, const char *name, const char *value)
{
    g_autofree char *actual = get_property(conf, name);
    return g_ascii_strcasecmp(actual, value) == 0;
}

// librdkafka would wait for ever for the application to give it a token.
static bool lacks_token(const rd_kafka_conf_t *conf)
{
    bool uses_sasl =
        property_is(conf, "security.protocol", "sasl_ssl") || property_is(conf, "security.protocol", "sasl_plaintext");
    return uses_sasl && property_is(conf, "sasl.mechanisms", "OAUTHBEARER") &&
           !property_is(conf, "sasl.oauthbearer.method", "oidc") &&
           !property_is(conf, "enable.sasl.oauthbearer.unsecure.jwt", "true");
}

rd_kafka_conf_t *properties_load(const Settings *settings, GError **error)
{
    g_autoptr(rd_kafka_conf_t) conf = rd_kafka_conf_new();
    for (size_t i = 0; i < G_N_ELEMENTS(defaults); i++) {
        if (rd_kafka_conf_set(conf, defaults[i][0], defaults[i][1], NULL, 0) != RD_KAFKA_CONF_OK)
            return FAIL_NULL(error, ERROR_SETTINGS, "this librdkafka lacks %s; use 2.0.2 or later", defaults[i][0]);
    }
    if ((settings->properties_path && !load_file(conf, settings->properties_path, error)) ||
        !load_environment(conf, error))
        return NULL;
    for (char **property = settings->properties; *property; property++) {
        g_auto(GStrv) parts = g_strsplit(*property, "=", 2);
        if (!set_property(conf, g_strstrip(parts[0]), parts[1], error))
            return NULL;
    }
    if (settings->brokers && !set_property(conf, "bootstrap.servers", settings->brokers, error))
        return NULL;
    g_autofree char *brokers = get_property(conf, "metadata.broker.list");
    if (!*brokers)
        return FAIL_NULL(error, ERROR_SETTINGS, "this command needs Kafka; give --brokers or set OUTBOX_BROKERS");
    if (lacks_token(conf))
        return FAIL_NULL(error, ERROR_SETTINGS,
                         "Kafka's OAUTHBEARER login has no source of tokens; set sasl.oauthbearer.method=oidc, "
                         "sasl.oauthbearer.token.endpoint.url, sasl.oauthbearer.client.id and "
                         "sasl.oauthbearer.client.secret");
    return g_steal_pointer(&conf);
}

char *properties_fingerprint(const rd_kafka_conf_t *conf)
{
    g_autoptr(GChecksum) checksum = g_checksum_new(G_CHECKSUM_SHA256);
    size_t count = 0;
    const char **dump = rd_kafka_conf_dump((rd_kafka_conf_t *)conf, &count);
    for (size_t i = 0; i < count; i += 2) {
        if (g_str_has_prefix(dump[i], "ssl.") || g_str_has_prefix(dump[i], "sasl.")) {
            g_autofree char *value = get_property(conf, dump[i]);
            g_checksum_update(checksum, (const guchar *)value, (gssize)strlen(value) + 1);
        }
    }
    rd_kafka_conf_dump_free(dump, count);
    for (size_t i = 0; i < G_N_ELEMENTS(credential_files); i++) {
        g_autofree char *path = get_property(conf, credential_files[i]);
        g_autofree char *contents = NULL;
        gsize length = 0;
        if (g_file_get_contents(path, &contents, &length, NULL))
            g_checksum_update(checksum, (const guchar *)contents, (gssize)length);
    }
    return g_strdup(g_checksum_get_string(checksum));
}

bool properties_create_topics(const rd_kafka_conf_t *conf)
{
    return property_is(conf, "allow.auto.create.topics", "true");
}

char *properties_caveat(const rd_kafka_conf_t *conf)
{
    g_autofree char *mechanism = get_property(conf, "sasl.mechanisms");
    if (!g_str_has_prefix(mechanism, "SCRAM") || rd_kafka_version() >= 0x020601ff)
        return NULL;
    return g_strdup_printf(
        "librdkafka %s cannot log in to Kafka 4 with SCRAM; use librdkafka 2.6.1 or later, as in the "
        "image, or PLAIN over TLS",
        rd_kafka_version_str());
}
