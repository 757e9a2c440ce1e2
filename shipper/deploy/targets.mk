CONTAINER_BUILD ?= $(if $(shell command -v docker),docker,$(if $(shell command -v podman),podman,buildah)) build
IMAGE ?= outbox-shipper:$(VERSION)
POSTGRES_IMAGE ?= outbox-postgres:$(VERSION)

.PHONY: image image-postgres deb deb-shipper deb-decoder

image:
	$(CONTAINER_BUILD) $(if $(BASE),--build-arg BASE=$(BASE)) -f shipper/deploy/Dockerfile -t $(IMAGE) .

image-postgres:
	$(CONTAINER_BUILD) $(if $(BASE),--build-arg BASE=$(BASE)) -f shipper/deploy/postgres.Dockerfile \
		-t $(POSTGRES_IMAGE) .

deb: deb-shipper deb-decoder

deb-shipper deb-decoder: deb-%: %
	shipper/deploy/debian/build.sh $*
