// Package volume holds the interfaces of the volume plugins, the types that they share
// with the reconciler, and the layout of their folders. It is the counterpart of the
// kubelet's pkg/volume.
package volume

import (
	"context"
	"errors"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"deckhand/volumemanager/internal/mounts"
)

// A Kind names a plugin, and its folder under a pod's volumes.
type Kind string

// The kinds of volume, by the kubelet's names.
const (
	EmptyDir    Kind = "kubernetes.io~empty-dir"
	HostPath    Kind = "kubernetes.io~host-path"
	ConfigMap   Kind = "kubernetes.io~configmap"
	Secret      Kind = "kubernetes.io~secret" //nolint:gosec // A folder's name.
	DownwardAPI Kind = "kubernetes.io~downward-api"
	Projected   Kind = "kubernetes.io~projected"
	Local       Kind = "kubernetes.io~local-volume"
	NFS         Kind = "kubernetes.io~nfs"
	CSI         Kind = "kubernetes.io~csi"
)

// PluginName returns the kind as metrics and listings spell it, such as kubernetes.io/csi.
func (k Kind) PluginName() string { return strings.Replace(string(k), "~", "/", 1) }

// A Ref is one pod's mount of a volume. It is enough to tear the mount down,
// and can be read back from disk.
type Ref struct {
	Pod   types.UID
	Kind  Kind
	Name  string // the PersistentVolume's, or else the pod's name for it
	Block bool
	// Shared volumes are staged once for all the pods that use them.
	Shared bool
	// Driver and Handle are a CSI volume's, and empty if its record is lost.
	Driver, Handle string
}

// Volume identifies the volume behind a mount: it is equal for all pods that share one.
func (r Ref) Volume() Ref {
	if r.Shared {
		r.Pod = ""
		if r.Kind == CSI && !r.Block { // Staged by handle, whichever object names it.
			r.Name = ""
		}
	}
	return r
}

// UniqueName is a CSI volume's name in the Node's status.
func (r Ref) UniqueName() v1.UniqueVolumeName {
	return v1.UniqueVolumeName("kubernetes.io/csi/" + r.Driver + "^" + r.Handle)
}

// A Spec is all that is needed to set a mount up. It is never modified.
type Spec struct {
	Ref      Ref
	Pod      *v1.Pod
	Source   *v1.Volume
	Claim    *v1.PersistentVolumeClaim // nil unless Source names one
	PV       *v1.PersistentVolume      // in CSI form, if written for an in-tree cloud plugin
	Driver   *storagev1.CSIDriver      // nil if there is no such object
	ReadOnly bool
	// KeptReadOnly means that ReadOnly is set only because the mount was found read-only.
	KeptReadOnly bool
	// Attachable volumes are attached to the node by a controller.
	Attachable bool
	// MountContext, unless empty, is the SELinux label for the mount option context=.
	MountContext string
}

// FSGroup returns the group that should own the volume, if any.
func (s *Spec) FSGroup() *int64 {
	if s.Pod.Spec.SecurityContext == nil {
		return nil
	}
	return s.Pod.Spec.SecurityContext.FSGroup
}

// A Location is how containers reach a mount.
type Location struct {
	Path     string
	ReadOnly bool // whatever the container asks for
	Relabel  bool // the runtime may give it the pod's SELinux label
	// Generated volumes are written by the agent, which therefore also makes
	// the mount points of volumes nested in them.
	Generated bool
}

// A PublishResult is what a call of Publish asks of the reconciler.
type PublishResult struct {
	// RefreshAt, unless zero, is when Publish is due again.
	RefreshAt time.Time
	// NeedsFSGroup asks for the pod's fsGroup to be applied before first use.
	NeedsFSGroup bool
	// FoundReadOnly means that a raw device turned out to be published read-only already,
	// which the mount table does not show. It holds even with an error.
	FoundReadOnly bool
	// Usable matters with an error: it means that earlier content is still in place.
	Usable bool
}

// Reconstructed is a mount, or a staged volume, that was found on disk.
type Reconstructed struct {
	Ref Ref
	// Intact means that it is mounted, and needs no call to be usable.
	Intact bool
	// ReadOnly means that a CSI volume's target is mounted read-only.
	ReadOnly bool
	// MountContext is the [Spec.MountContext] that it was set up with.
	MountContext string
}

// Usage is a mount's statistics and health.
type Usage struct {
	stats.FsStats
	// Problems are what the driver finds wrong. None means healthy or unknown.
	Problems []string
}

// A Plugin serves one kind of volume. Its calls are idempotent, and those that
// change one volume never overlap. A failed call leaves the volume uncertain,
// unless the error is marked by [NoEffect].
type Plugin interface {
	// Locate returns how containers reach the mount. It does no I/O.
	Locate(*Spec) Location
	// Publish sets a mount up, as the kubelet's SetUp does. With refresh, it brings a
	// finished mount up to date.
	Publish(ctx context.Context, spec *Spec, refresh bool) (PublishResult, error)
	// Unpublish removes a mount and its folder, as the kubelet's TearDown does.
	Unpublish(context.Context, Ref) error
	// Reconstruct completes a Ref that was read from a pod's folder. It must not touch
	// the volume itself, which may be dead.
	Reconstruct(Ref, mounts.Table) Reconstructed
	// Measure returns nil for a volume that has no statistics.
	Measure(context.Context, *Spec) (*Usage, error)
}

// A Stager prepares a shared volume once for all pods. Its Refs are those of [Ref.Volume].
type Stager interface {
	// Stage is the kubelet's MountDevice, and CSI's NodeStageVolume.
	Stage(context.Context, *Spec) error
	// Unstage is the kubelet's UnmountDevice, and CSI's NodeUnstageVolume.
	Unstage(context.Context, Ref) error
	// Staged lists the volumes that may be staged, without touching them.
	Staged() ([]Reconstructed, error)
}

type noEffect struct{ error }

func (e noEffect) Unwrap() error { return e.error }

// NoEffect marks a failure that certainly left the volume as it was.
func NoEffect(err error) error {
	if err == nil {
		return nil
	}
	return noEffect{err}
}

// HadNoEffect reports whether err is marked by [NoEffect].
func HadNoEffect(err error) bool {
	_, ok := errors.AsType[noEffect](err)
	return ok
}
