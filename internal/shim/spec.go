package shim

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"

	"deckhand/internal/holder"
)

// containerSpec is the part of a container's OCI spec that the shim acts on.
type containerSpec struct {
	Mounts []struct {
		Options []string `json:"options"`
	} `json:"mounts"`
	Linux struct {
		Namespaces []specs.LinuxNamespace `json:"namespaces"`
	} `json:"linux"`
}

func readSpec[Spec holder.Spec | containerSpec](bundle string, spec *Spec) error {
	text, err := os.ReadFile(filepath.Join(bundle, "config.json"))
	if err != nil {
		return err
	}
	return json.Unmarshal(text, spec)
}

// checkIsolation refuses a container that asks for its sandbox's PID or user namespace, since
// a holder's are the host's. No node agent asks for that in a sandbox that may have a holder.
func (c *containerSpec) checkIsolation(holderPID uint32) error {
	for _, namespace := range c.Linux.Namespaces {
		hosts := namespace.Type == specs.PIDNamespace || namespace.Type == specs.UserNamespace
		if hosts && filepath.Dir(namespace.Path) == fmt.Sprintf("/proc/%d/ns", holderPID) {
			return fmt.Errorf("the sandbox has no %s namespace to share; make it with the container's namespace options: %w",
				namespace.Type, errdefs.ErrInvalidArgument)
		}
	}
	return nil
}

// needsNewMountCalls reports whether the container has a user namespace or a recursive read-only mount.
func (c *containerSpec) needsNewMountCalls() bool {
	for _, mount := range c.Mounts {
		if slices.Contains(mount.Options, "rro") {
			return true
		}
	}
	return slices.ContainsFunc(c.Linux.Namespaces, func(n specs.LinuxNamespace) bool { return n.Type == specs.UserNamespace })
}

// preferRunc changes the bundled runtime's crun to its runc, if it has one, for a container that needs open_tree or
// mount_setattr. A crun that was built with old kernel headers lacks those calls, and still lists the features.
func preferRunc(spec *containerSpec, settings *options.Options) (changed bool) {
	runDir := filepath.Dir(settings.GetRoot())
	if settings.GetBinaryName() != filepath.Join(runDir, "bin/crun") || !spec.needsNewMountCalls() {
		return false
	}
	runc := filepath.Join(runDir, "bin/runc")
	if _, err := os.Stat(runc); err != nil {
		return false
	}
	settings.BinaryName, settings.Root = runc, filepath.Join(runDir, "runc")
	return true
}
