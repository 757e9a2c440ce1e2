#!/bin/sh
# Packages the shipper or the plugin into $BUILD/deb, for the Debian release that it runs on. Called by `make deb`.
set -eu
umask 022

here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
mkdir -p "$root/DEBIAN" "$work/debian" "$BUILD/deb"

stage_shipper() {
    package=outbox-shipper
    depends=passwd
    summary="relay from a PostgreSQL outbox table to Kafka"
    binary=$root/usr/bin/outbox-shipper
    make install-shipper DESTDIR="$root" PREFIX=/usr
    install -D -m 644 "$here/outbox-shipper.service" "$root/usr/lib/systemd/system/outbox-shipper.service"
    install -D -m 600 "$here/outbox-shipper.env" "$root/etc/default/outbox-shipper"
    install -D -m 644 -t "$root/usr/share/outbox-shipper" "$here/../prometheus/alerts.yml"
    install -D -m 644 -t "$root/usr/share/outbox-shipper/sql" sql/*.sql
    install -m 755 -t "$root/DEBIAN" "$here/postinst" "$here/prerm" "$here/postrm"
    echo /etc/default/outbox-shipper >"$root/DEBIAN/conffiles"
}

stage_decoder() {
    major=$("$PG_CONFIG" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/')
    package=postgresql-$major-outbox-decoder
    depends=postgresql-$major
    summary="logical decoding plugin that emits the inserts on an outbox table"
    binary=$root/usr/lib/postgresql/$major/lib/outbox_decoder.so
    install -D -m 644 "$BUILD/pg$major/outbox_decoder.so" "$binary"
}

# dpkg-shlibdeps insists on a debian/control, but needs nothing from it.
libraries_of() {
    touch "$work/debian/control"
    (cd "$work" && dpkg-shlibdeps -O "$1") >"$work/substvars"
    sed -n 's/^shlibs:Depends=//p' "$work/substvars"
}

case ${1-} in
shipper) stage_shipper ;;
decoder) stage_decoder ;;
*) echo "usage: $0 shipper|decoder" >&2 && exit 2 ;;
esac

strip --strip-unneeded "$binary"
libraries=$(libraries_of "$binary")
cat >"$root/DEBIAN/control" <<CONTROL
Package: $package
Version: $VERSION
Architecture: $(dpkg --print-architecture)
Maintainer: ${DEBFULLNAME:-Local build} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: $depends, $libraries
Section: database
Priority: optional
Description: $summary
 Part of a relay that gets every event committed to a transactional outbox
 into Kafka, in order per aggregate.
CONTROL
dpkg-deb --root-owner-group --build "$root" "$BUILD/deb"
