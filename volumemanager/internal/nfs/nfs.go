// Package nfs mounts an NFS export for each pod, through the node's mount.nfs.
package nfs

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/usage"
	"deckhand/volumemanager/internal/volume"
)

// Plugin serves NFS volumes, inline and persistent.
type Plugin struct{ Root volume.Root }

// Locate implements [volume.Plugin].
func (p Plugin) Locate(spec *volume.Spec) volume.Location {
	_, options := arguments(spec)
	return volume.Location{Path: p.Root.Mount(spec.Ref), ReadOnly: slices.Contains(options, "ro")}
}

func arguments(spec *volume.Spec) (export string, options []string) {
	source, readOnly := spec.Source.NFS, spec.ReadOnly
	if spec.PV != nil {
		source, options = spec.PV.Spec.NFS, slices.Clone(spec.PV.Spec.MountOptions)
	}
	if readOnly || source.ReadOnly {
		options = append(options, "ro")
	}
	server := source.Server
	if address, err := netip.ParseAddr(server); err == nil && address.Is6() {
		server = "[" + server + "]"
	}
	return server + ":" + source.Path, options
}

// Publish implements [volume.Plugin].
func (p Plugin) Publish(_ context.Context, spec *volume.Spec, again bool) (volume.Outcome, error) {
	if again {
		return volume.Outcome{}, nil
	}
	export, options := arguments(spec)
	if strings.HasPrefix(export, "-") { // mount(8) would read it as an option.
		return volume.Outcome{}, volume.NoEffect(fmt.Errorf("nfs export %q does not start with a host name or address", export))
	}
	target := p.Root.Mount(spec.Ref)
	return volume.Outcome{}, mounts.Ensure(target, func() error { return mounts.Command().Mount(export, target, "nfs", options) })
}

// Unpublish implements [volume.Plugin].
func (p Plugin) Unpublish(_ context.Context, ref volume.Ref) error {
	return mounts.Release(p.Root.Mount(ref))
}

// Inspect implements [volume.Plugin].
func (p Plugin) Inspect(ref volume.Ref, table mounts.Table) volume.Found {
	return volume.Found{Ref: ref, Intact: table.At(p.Root.Mount(ref)) != nil}
}

// Measure implements [volume.Plugin].
func (p Plugin) Measure(_ context.Context, spec *volume.Spec) (*volume.Usage, error) {
	return usage.FileSystem(p.Root.Mount(spec.Ref))
}
