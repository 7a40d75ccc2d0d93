package volumemanager

import (
	"context"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"deckhand/volumemanager/internal/volume"
)

// A State is what is known of a mount, or of a shared volume's staging.
type State string

// The three values of the actual state.
const (
	Unmounted State = "unmounted"
	Mounted   State = "mounted"
	// Uncertain follows a timeout or a restart. An uncertain volume is set up
	// again if it is desired, and torn down once its pod is released.
	Uncertain State = "uncertain"
)

// actualStateOfWorld is what is, or may be, attached, staged and mounted on the
// node. Reconstruction fills it at the start, and operations update it as they
// end. It does no I/O and has no lock of its own: Manager.mu guards it and
// everything that it points to.
type actualStateOfWorld struct {
	volumes map[volume.Ref]*nodeVolume // by [volume.Ref.Volume]
	// podMounts lists the same mounts by pod. The key is not the UID, because a
	// static pod that is put back has the UID of the one that was just removed.
	podMounts map[*desiredPod][]*mount

	node *v1.Node // the latest one; nil before the first
	// attached holds the volumes that node lists as both in use and attached.
	attached sets.Set[v1.UniqueVolumeName]
}

// A nodeVolume is a volume on this node, with the mounts of all pods that use it.
// It is the unit of the reconciler's work: it has one operation at a time.
type nodeVolume struct {
	ref       volume.Ref
	mounts    []*mount
	operation string      // the one in flight, worded for people; empty if none
	timer     *time.Timer // runs the reconciler when a retry or a refresh is due
	statsCall *statsCall  // the NodeGetVolumeStats call in flight, or nil

	// The rest applies to volumes that pods can share, which are staged.

	staging State
	retry   retry // of staging or unstaging
	// lastPod is the pod whose mount was deleted last, and so the one that it is unstaged after.
	lastPod types.UID
	// mountContext is the SELinux label that it is staged and published with; see selinux.go.
	mountContext string
	// reconstructed means that it was found on disk, and no pod has asked for it since.
	reconstructed bool
	// attachable volumes are listed in the Node's status.volumesInUse.
	attachable bool
	// reportedInUse means that a write of the Node's status which lists it has begun.
	reportedInUse bool
}

// A mount is one volume in one pod.
type mount struct {
	ref    volume.Ref
	pod    *desiredPod
	volume *nodeVolume
	spec   *volume.Spec // what to set it up from; nil if it is known only from disk

	state State
	// usable means that containers may start with it. That stays true after a
	// failed refresh, and is true for a mount that was found intact on disk.
	usable bool
	// foundReadOnly is [volume.Reconstructed.ReadOnly] or [volume.PublishResult.FoundReadOnly];
	// see [mount.pluginSpec].
	foundReadOnly bool

	// podLabel is the SELinux label that context= could give the pod. wantedContext is
	// the same if the feature gates allow that for this volume, and otherwise empty.
	podLabel, wantedContext string
	mixedLabels             bool // podLabel is empty because the pod's containers have different ones
	conflictReported        bool // see [Manager.reportLabelConflictLocked]

	stale         bool      // its spec, or an object that it shows, has changed
	refreshAt     time.Time // when its plugin wants to be called again; zero for never
	deferredUntil time.Time // see [Manager.deferTokenRefreshLocked]

	operation     string             // the one in flight, worded for people; empty if none
	cancelFSGroup context.CancelFunc // nil unless the fsGroup is being applied
	retry         retry              // of mounting or unmounting
	lastAttempt   time.Time          // when its last operation began

	// subPathsMu keeps a subPath from being mounted during or after the removal of
	// the subPaths. It is held across I/O, and is taken before Manager.mu.
	subPathsMu sync.Mutex
	sample     sample
}

// desired reports whether a pod that is not released has asked for the mount.
func (mt *mount) desired() bool { return mt.spec != nil && !mt.pod.released }

// mayBeMounted reports whether anything of the mount exists, or is being made, on the node.
func (mt *mount) mayBeMounted() bool { return mt.state != Unmounted || mt.operation != "" }

// mountsOf returns a pod's mounts in a new slice, so that the caller may run the
// reconciler, which deletes mounts, while it iterates.
func (a *actualStateOfWorld) mountsOf(p *desiredPod) []*mount { return slices.Clone(a.podMounts[p]) }

func (a *actualStateOfWorld) hasMounts(p *desiredPod) bool { return len(a.podMounts[p]) > 0 }

// releasedMounts returns the mounts that are being torn down, or wait their turn for that.
func (a *actualStateOfWorld) releasedMounts() (refs []volume.Ref) {
	for p, mounts := range a.podMounts {
		for _, mt := range mounts {
			if p.released {
				refs = append(refs, mt.ref)
			}
		}
	}
	return refs
}

// mountAt returns the mount that has ref's path in the pod's folder, or nil.
func (a *actualStateOfWorld) mountAt(p *desiredPod, ref volume.Ref) *mount {
	for _, mt := range a.podMounts[p] {
		if mt.ref.Kind == ref.Kind && mt.ref.Name == ref.Name && mt.ref.Block == ref.Block {
			return mt
		}
	}
	return nil
}

// ensureVolume returns a volume's entry, and adds an unstaged one if there is none.
func (a *actualStateOfWorld) ensureVolume(ref volume.Ref) *nodeVolume {
	v := a.volumes[ref]
	if v == nil {
		v = &nodeVolume{ref: ref, staging: Unmounted}
		a.volumes[ref] = v
	}
	return v
}

func (a *actualStateOfWorld) addMount(p *desiredPod, ref volume.Ref, state State) *mount {
	mt := &mount{ref: ref, pod: p, volume: a.ensureVolume(ref.Volume()), state: state}
	a.podMounts[p] = append(a.podMounts[p], mt)
	mt.volume.mounts = append(mt.volume.mounts, mt)
	return mt
}

// deleteMount removes a mount's entry, and wakes those who wait for its pod.
func (a *actualStateOfWorld) deleteMount(mt *mount) {
	same := func(other *mount) bool { return other == mt }
	a.podMounts[mt.pod] = slices.DeleteFunc(a.podMounts[mt.pod], same)
	if !a.hasMounts(mt.pod) {
		delete(a.podMounts, mt.pod)
	}
	mt.volume.mounts = slices.DeleteFunc(mt.volume.mounts, same)
	mt.volume.lastPod = mt.ref.Pod
	mt.pod.changed.Fire()
}

// setTimer replaces the volume's timer with one that calls due at the given time.
// With the zero time it only stops the old timer.
func (v *nodeVolume) setTimer(at time.Time, due func()) {
	if v.timer != nil {
		v.timer.Stop()
		v.timer = nil
	}
	if !at.IsZero() {
		v.timer = time.AfterFunc(time.Until(at), due)
	}
}
