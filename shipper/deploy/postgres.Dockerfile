# The official PostgreSQL image plus the plugin. Build it from the top of the repository, with `make image-postgres`.
# BASE is any of its Debian variants from 15 to 18; they set PG_MAJOR.
ARG BASE=docker.io/library/postgres:17-trixie

FROM ${BASE} AS build
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        dpkg-dev gcc libc6-dev make pkg-config protobuf-c-compiler \
        libprotobuf-c-dev "postgresql-server-dev-$PG_MAJOR"
WORKDIR /src
COPY . .
RUN make -j"$(nproc)" deb-decoder PG_CONFIG="/usr/lib/postgresql/$PG_MAJOR/bin/pg_config"

FROM ${BASE}
COPY --from=build /src/build/deb/*.deb /tmp/
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends /tmp/*.deb \
    && rm -rf /tmp/*.deb /var/lib/apt/lists/*
# initdb copies the sample into each new data directory. A minor version that does not know output_plugin_libraries
# refuses to start with it.
RUN sample="/usr/share/postgresql/$PG_MAJOR/postgresql.conf.sample" \
    && printf '%s\n' "wal_level = logical" "max_slot_wal_keep_size = 20GB" >> "$sample" \
    && if grep -q output_plugin_libraries "$sample"; then \
           echo "output_plugin_libraries = 'pgoutput, test_decoding, outbox_decoder'" >> "$sample"; \
       fi
