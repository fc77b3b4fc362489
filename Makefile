.PHONY: test test-azure soak simulate chaos explore e2e e2e-vm lint demo release bench crds image dist

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
IMAGE ?= keelson:$(VERSION)
TARGET := $(or $(CARGO_TARGET_DIR),target)

# ALL=1 includes the tests that need further tools or data. ONLY=name runs those with that in their names.
test:
	testbed/test.sh $(if $(ALL),--include-ignored --skip a_real_subscription) $(ONLY)

# Needs AZURE_JSON and NODE_IP, and creates billable resources: see docs/cloud.md.
test-azure:
	cargo test --locked --test cluster -- --ignored a_real_subscription

# The simulator and the fuzzer for long, and then chaos on a real control plane.
TURNS ?= 1000000
MINUTES ?= 20
soak: simulate chaos

simulate:
	KEELSON_TURNS=$(TURNS) KEELSON_SETS=100000 KEELSON_FUZZ=1000000 cargo test --workspace --locked --bin keelson \
		--config testbed/simulate.toml -- --nocapture --test-threads=1 $(or $(ONLY),::sim:: fuzz)

chaos: release
	cargo build --workspace --locked --bins --examples
	exec $(TARGET)/debug/examples/chaos $(TARGET)/release/keelson $(MINUTES)

# Seeded rolls on a real control plane. SEED=7 replays one, FROM=100 starts there, and BINARY= checks another build.
explore:
	cargo build --workspace --locked --bins --examples
	exec $(TARGET)/debug/examples/explore $(or $(BINARY),$(TARGET)/debug/keelson) --minutes=$(MINUTES) \
		$(if $(SEED),--seed=$(SEED)) $(if $(FROM),--from=$(FROM)) $(if $(JOBS),--jobs=$(JOBS))

# Needs Docker. ONLY=name runs one scenario.
e2e:
	cargo build --workspace --locked --bins --examples
	exec $(TARGET)/debug/examples/e2e $(TARGET)/debug/keelson $(ONLY)

# Needs root and Docker on Debian, and installs QEMU. ONLY=name runs one scenario.
e2e-vm:
	cargo build --workspace --locked --bins --examples
	exec $(TARGET)/debug/examples/e2e-vm $(TARGET)/debug/keelson $(ONLY)

lint:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- --deny warnings

# KEEP=1 keeps the cluster up afterwards and prints its kubeconfig.
demo:
	cargo build --workspace --locked --bins --examples
	exec $(TARGET)/debug/examples/demo $(TARGET)/debug/keelson $(if $(KEEP),--keep)

release:
	cargo build-static

# ONLY=name runs one benchmark. KEELSON_BENCH_NODES=100 makes ONLY=pods and ONLY=surge smaller trials.
bench: release
	cargo build --workspace --locked --bins --examples
	exec $(TARGET)/debug/examples/bench $(TARGET)/release/keelson $(ONLY)

# Also writes docs/fields.md.
crds:
	KEELSON_WRITE_CRDS=1 cargo test --workspace --bin keelson committed_crds

# WITH="cloud admission" adds components to dist/deploy. BUILD_BASE and RUNTIME_BASE replace the Dockerfile's bases.
image:
	docker build $(DOCKER_FLAGS) $(foreach base,BUILD_BASE RUNTIME_BASE,$(if $($(base)),--build-arg '$(base)=$($(base))')) --tag '$(IMAGE)' .
	mkdir -p dist/deploy dist/surge
	$(call kustomization,deploy,$(WITH)) > dist/deploy/kustomization.yaml
	$(call kustomization,deploy/surge,$(filter $(SURGE_PARTS),$(WITH))) > dist/surge/kustomization.yaml
	@echo "Push $(IMAGE), then install it with: kubectl apply -k dist/deploy/ (or dist/surge/, for surge alone)"

# The components that also apply to surge alone.
SURGE_PARTS := gke alerts service-monitor dashboard
# Prints a kustomization of a folder, with these components and IMAGE.
kustomization = printf '%s\n' 'apiVersion: kustomize.config.k8s.io/v1beta1' 'kind: Kustomization' 'resources: [../../$(1)]' \
	'components:' $(foreach part,$(2),'- ../../deploy/components/$(part)') 'images:' \
	'- {name: keelson, newName: "$(IMAGE_NAME)", newTag: "$(IMAGE_TAG)"}'

# The archive, the single-file manifests and the chart, with IMAGE in each.
dist: release
	packaging/dist.sh '$(TARGET)/release/keelson' '$(VERSION)' '$(IMAGE_NAME)' '$(IMAGE_TAG)'

# A colon before the last slash is a registry's port, not a tag.
IMAGE_TAG = $(or $(word 2,$(subst :, ,$(notdir $(IMAGE)))),latest)
IMAGE_NAME = $(patsubst %:$(IMAGE_TAG),%,$(IMAGE))
