#include "kafka/probe.h"

#include "kafka/topic.h"

enum {
    PROBE_TIMEOUT_MS = 6000
};

// The caller frees the text.
static char *first_error(Client *client, rd_kafka_resp_err_t fallback)
{
    char *text = NULL;
    rd_kafka_event_t *event = NULL;
    while (!text && (event = rd_kafka_queue_poll(client->reports, 0))) {
        if (rd_kafka_event_type(event) == RD_KAFKA_EVENT_ERROR &&
            rd_kafka_event_error(event) != RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN)
            text = g_strdup(rd_kafka_event_error_string(event));
        rd_kafka_event_destroy(event);
    }
    return text ? text : g_strdup(rd_kafka_err2str(fallback));
}

Client *probe_connect(const rd_kafka_conf_t *properties, GError **error)
{
    Client *client = client_new(properties, CLIENT_METADATA, -1, error);
    if (!client)
        return NULL;
    const rd_kafka_metadata_t *metadata = NULL;
    rd_kafka_resp_err_t code = rd_kafka_metadata(client->handle, 1, NULL, &metadata, PROBE_TIMEOUT_MS);
    if (!code) {
        rd_kafka_metadata_destroy(metadata);
        return client;
    }
    g_autofree char *reason = first_error(client, code);
    client_free(client);
    return FAIL_NULL(error, ERROR_FAILED,
                     "no broker answers: %s; check --brokers, and the security.protocol, ssl and sasl properties",
                     reason);
}

char *probe_cluster_id(Client *client, GError **error)
{
    const rd_kafka_metadata_t *metadata = NULL;
    char *id = client_cluster_id(client);
    if (id)
        return id;
    rd_kafka_resp_err_t code = rd_kafka_metadata(client->handle, 1, NULL, &metadata, PROBE_TIMEOUT_MS);
    if (code)
        return FAIL_NULL(error, ERROR_FAILED, "cannot ask Kafka for its cluster id: %s", rd_kafka_err2str(code));
    rd_kafka_metadata_destroy(metadata);
    id = client_cluster_id(client);
    return id ? id : g_strdup("");
}

bool probe_topic(Client *client, const char *name, GError **error)
{
    const rd_kafka_metadata_t *metadata = NULL;
    rd_kafka_resp_err_t code =
        rd_kafka_metadata(client->handle, 0, client_topic(client, name), &metadata, PROBE_TIMEOUT_MS);
    if (code)
        return FAIL(error, ERROR_FAILED, "cannot look up topic %s: %s", name, rd_kafka_err2str(code));
    Topic *topic = topic_new(name);
    if (metadata->topic_cnt > 0)
        topic_learn(topic, &metadata->topics[0], 0);
    const char *problem = topic->denial.failure ? topic->denial.failure->text : topic->weakness;
    bool usable = !problem || FAIL(error, ERROR_FAILED, "%s: %s", name, problem);
    topic_free(topic);
    rd_kafka_metadata_destroy(metadata);
    return usable;
}

#if PROBE_SEES_RIGHTS
static bool lacks_write(const rd_kafka_DescribeTopics_result_t *result)
{
    size_t count = 0;
    const rd_kafka_TopicDescription_t **topics = rd_kafka_DescribeTopics_result_topics(result, &count);
    const rd_kafka_AclOperation_t *operations =
        count > 0 ? rd_kafka_TopicDescription_authorized_operations(topics[0], &count) : NULL;
    for (size_t i = 0; operations && i < count; i++) {
        if (operations[i] == RD_KAFKA_ACL_OPERATION_WRITE)
            return false;
    }
    return operations != NULL; // some clusters do not tell
}

bool probe_write_right(Client *client, const char *name, GError **error)
{
    rd_kafka_AdminOptions_t *options = rd_kafka_AdminOptions_new(client->handle, RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
    rd_kafka_AdminOptions_set_include_authorized_operations(options, 1);
    rd_kafka_AdminOptions_set_request_timeout(options, PROBE_TIMEOUT_MS, NULL, 0);
    rd_kafka_TopicCollection_t *topics = rd_kafka_TopicCollection_of_topic_names(&name, 1);
    rd_kafka_queue_t *answers = rd_kafka_queue_new(client->handle);
    rd_kafka_DescribeTopics(client->handle, topics, options, answers);
    rd_kafka_event_t *answer = rd_kafka_queue_poll(answers, -1);
    bool allowed = rd_kafka_event_error(answer)
                       ? FAIL(error, ERROR_FAILED, "cannot look up the rights on topic %s: %s", name,
                              rd_kafka_event_error_string(answer))
                       : !lacks_write(rd_kafka_event_DescribeTopics_result(answer)) ||
                             FAIL(error, ERROR_FAILED,
                                  "%s: the topic may be seen but not written; grant this principal Write on it", name);
    rd_kafka_event_destroy(answer);
    rd_kafka_queue_destroy(answers);
    rd_kafka_TopicCollection_destroy(topics);
    rd_kafka_AdminOptions_destroy(options);
    return allowed;
}
#else
bool probe_write_right(G_GNUC_UNUSED Client *client, G_GNUC_UNUSED const char *name, G_GNUC_UNUSED GError **error)
{
    return true;
}
#endif
