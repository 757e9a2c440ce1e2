# The shipper. Build it from the top of the repository, with `make image`.
# Debian 13, because SCRAM with Kafka 4 needs a newer librdkafka than Debian 12 has.
ARG BASE=docker.io/library/debian:13-slim

FROM ${BASE} AS build
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        dpkg-dev gcc libc6-dev make pkg-config protobuf-c-compiler \
        libevent-dev libglib2.0-dev libinih-dev libjansson-dev libpq-dev libprotobuf-c-dev librdkafka-dev
WORKDIR /src
COPY . .
RUN make -j"$(nproc)" deb-shipper

FROM ${BASE}
# The package names exactly the libraries that the binary was linked with.
COPY --from=build /src/build/deb/*.deb /tmp/
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates /tmp/*.deb \
    && rm -rf /tmp/*.deb /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /nonexistent --shell /usr/sbin/nologin outbox
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
ENV OUTBOX_LISTEN=0.0.0.0:9745
EXPOSE 9745
# The shipper handles SIGTERM and starts no child, so it needs no init in front of it.
ENTRYPOINT ["outbox-shipper"]
CMD ["run"]
