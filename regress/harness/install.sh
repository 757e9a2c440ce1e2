#!/bin/bash
# Installs what the named components lack, and nothing else. Safe to repeat, and to run twice at once.
# Debian packages come through apt; everything else goes into $TOOLS_DIR, outside the source tree.
#
#   build            compiler and libraries for the plugin and the shipper
#   postgresql       Debian's server
#   python           the virtual environment of the harness
#   kafka[-VERSION]  Apache Kafka with Connect, from Maven Central
#   debezium         its PostgreSQL connector, from Maven Central
#   test-tools       other programs that the end-to-end tests run
#   valgrind         for the plugin's suite under Valgrind
#   fuzz             Clang and libFuzzer
#   containers       Buildah, and a minimal Debian 13 to build images on (needs root)
#   lint             formatters and linters
#   postgresql-N     PostgreSQL N, or a minor release such as 17.6, from conda-forge (needs micromamba)
#   librdkafka       the newest librdkafka from conda-forge (needs micromamba)
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
tools=${TOOLS_DIR:-/var/tmp/outbox-tools-$(id -u)}
default_kafka=4.4.0
debezium_version=3.8.0.Final

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

debian() {
    local package missing=()
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "installing ${missing[*]}"
    [ -n "${apt_updated:-}" ] || as_root apt-get -qq -o DPkg::Lock::Timeout=600 update
    apt_updated=yes
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -o DPkg::Lock::Timeout=600 install --no-install-recommends "${missing[@]}" >/dev/null
}

# The major version of this Debian release's own PostgreSQL.
debian_postgresql() {
    debian libpq-dev
    dpkg-query -W -f '${Version}' libpq-dev | cut -d. -f1
}

install_build() {
    debian gcc libc6-dev make pkg-config libpq-dev librdkafka-dev libprotobuf-c-dev protobuf-c-compiler \
        libevent-dev libglib2.0-dev libjansson-dev libinih-dev
    debian "postgresql-server-dev-$(debian_postgresql | tail -n 1)"
}

install_python() {
    local venv=$tools/venv
    cmp -s "$here/requirements.txt" "$venv/requirements.txt" && return
    # Debian's interpreter, as one under a private home directory is out of other users' reach.
    debian python3 python3-venv
    echo "installing Python packages into $venv"
    [ -x "$venv/bin/pip" ] || /usr/bin/python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$here/requirements.txt"
    cp "$here/requirements.txt" "$venv/"
}

# maven NAME POM [OPTION...]: copies the jars that POM depends on into $tools/NAME.
maven() {
    local target=$tools/$1 pom=$2
    shift 2
    command -v java >/dev/null || debian default-jre-headless
    cmp -s "$pom" "$target/pom.xml" && return
    command -v mvn >/dev/null || debian maven
    echo "installing $target"
    rm -rf "$target.partial"
    mkdir "$target.partial"
    cp "$pom" "$target.partial/pom.xml"
    mvn --batch-mode --quiet --file "$target.partial/pom.xml" "$@" -DoutputDirectory="$target.partial" \
        -DincludeScope=runtime org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies
    rm -rf "$target"
    mv "$target.partial" "$target"
}

# conda NAME PACKAGE FILE: creates $tools/NAME, unless it already holds FILE.
conda() {
    [ -e "$tools/$1/$3" ] && return
    echo "installing $tools/$1"
    micromamba create --quiet --yes --prefix "$tools/$1" --channel conda-forge "$2"
}

install_containers() {
    debian buildah debootstrap systemd
    [ -d "$tools/debian-13" ] && return
    echo "installing $tools/debian-13"
    rm -rf "$tools/debian-13.partial"
    debootstrap --variant=minbase trixie "$tools/debian-13.partial" >/dev/null
    mv "$tools/debian-13.partial" "$tools/debian-13"
}

install_component() {
    case $1 in
    build) install_build ;;
    postgresql) debian "postgresql-$(debian_postgresql | tail -n 1)" ;;
    python) install_python ;;
    kafka) install_component "kafka-${KAFKA_VERSION:-$default_kafka}" ;;
    kafka-*) maven "$1" "$here/kafka.pom.xml" "-Dkafka.version=${1#kafka-}" ;;
    debezium) maven "debezium-$debezium_version" "$here/debezium.pom.xml" "-Ddebezium.version=$debezium_version" ;;
    test-tools) debian openssl pgbouncer prometheus ;;
    valgrind) debian valgrind ;;
    fuzz) debian clang libclang-rt-dev ;;
    containers) install_containers ;;
    lint) debian clang-format clang-tidy shellcheck git ;;
    postgresql-*) conda "$1" "postgresql=${1#postgresql-}" bin/pg_config ;;
    librdkafka) conda librdkafka librdkafka lib/librdkafka.so.1 ;;
    *)
        echo "$0: unknown component '$1'" >&2
        exit 2
        ;;
    esac
}

# PostgreSQL runs as another user when we are root, and must be able to read what is installed.
umask 022
mkdir -p "$tools"
exec 9>"$tools/.lock"
flock 9
for component; do
    install_component "$component"
done
