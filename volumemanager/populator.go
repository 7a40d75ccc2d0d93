package volumemanager

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/internal/backoff"
	"deckhand/volumemanager/internal/resolve"
	"deckhand/volumemanager/internal/volume"
)

// A node may get claims and PersistentVolumes but not watch them, so the
// populator reads them again and again.
const (
	// initialLookupBackoff follows the first failed lookup. It is short because the
	// API server refuses a node these objects for a moment after a pod is bound.
	initialLookupBackoff = 10 * time.Millisecond
	// waitingLookupPeriod applies while the pod waits for the volume. It also bounds the backoff.
	waitingLookupPeriod = 5 * time.Second
	// mountedLookupPeriod applies to a mounted CSI or local volume, which may grow or require republishing.
	mountedLookupPeriod = time.Minute
)

// After a restart of the agent, the tokens of running pods are requested one at a
// time: the first after tokenDelay, and the others tokenSpacing apart.
const (
	tokenDelay   = time.Second
	tokenSpacing = 20 * time.Millisecond
)

// SetPod adds a pod's volumes to the desired state, or brings them in line with an
// update of the pod. The pod must not be modified afterwards. SetPod does not
// block, and has no effect between [Manager.Release] and [Manager.RemovePodDir].
func (m *Manager) SetPod(pod *v1.Pod) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.desired.ensurePod(pod.UID)
	if p.released || (p.object != nil && sameForVolumes(p.object, pod)) {
		return
	}
	p.object = pod
	p.repeatLookups()
	for _, mt := range m.actual.mountsOf(p) {
		mt.retry.resetBackoff()
	}
	m.populateLocked(p)
}

// sameForVolumes reports whether two versions of a pod agree in all that volumes depend on.
func sameForVolumes(a, b *v1.Pod) bool {
	return maps.Equal(a.Labels, b.Labels) && maps.Equal(a.Annotations, b.Annotations) && reflect.DeepEqual(&a.Spec, &b.Spec)
}

// SourcesReady tells the manager that every pod has been given to [Manager.SetPod]
// or will be released. From then on it unstages the volumes that it found on disk
// and that no pod has.
func (m *Manager) SourcesReady() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.desired.sourcesReady {
		m.desired.sourcesReady = true
		m.reconcileAllLocked()
	}
}

// ObjectsChanged refreshes a pod's volumes after a change to a Secret or
// ConfigMap that the pod names. It does not block.
func (m *Manager) ObjectsChanged(uid types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.desired.pods[uid]
	if p == nil {
		return
	}
	for _, mt := range m.actual.mountsOf(p) {
		mt.stale = true
		mt.retry.resetBackoff()
		m.reconcileLocked(mt.volume)
	}
}

// populateLocked is the populator: it adds a pod's volumes to the desired state.
// A volume that depends on objects in the API server gets a goroutine to look it up.
func (m *Manager) populateLocked(p *desiredPod) {
	if p.object == nil || p.released {
		return
	}
	for name, source := range usedVolumes(p.object) {
		dv := p.volumes[name]
		if dv == nil {
			dv = &desiredVolume{}
			p.volumes[name] = dv
		}
		switch {
		case !resolve.NeedsLookup(source):
			spec, err := resolve.Direct(p.object, source)
			if err == nil {
				err = m.setSpecLocked(p, dv, spec)
			} else if mt := m.unsupportedMountLocked(p, name); mt != nil {
				dv.mount = mt
				err = nil
			}
			dv.retry.err = err
		case dv.stopLookup == nil && m.runningLocked():
			ctx, cancel := context.WithCancel(m.ctx)
			dv.stopLookup = cancel
			m.goroutines.Go(func() { m.lookupLoop(ctx, p, dv, source) })
		}
	}
	p.changed.Fire()
}

// lookupLoop resolves one volume through the API server, and repeats that for as
// long as the answer matters. ctx ends when the pod is released.
func (m *Manager) lookupLoop(ctx context.Context, p *desiredPod, dv *desiredVolume, source *v1.Volume) {
	delays := backoff.Exponential{Initial: initialLookupBackoff, Max: waitingLookupPeriod}
	resolvedOnce := false
	for {
		m.mu.Lock()
		pod := p.object
		m.mu.Unlock()
		began := time.Now()
		spec, err := m.resolver.Lookup(ctx, pod, source)

		m.mu.Lock()
		if ctx.Err() != nil { // Checked under the lock, so that a released pod gets no new mount.
			m.mu.Unlock()
			return
		}
		if err == nil {
			err = m.setSpecLocked(p, dv, spec)
		} else if errors.Is(err, resolve.ErrUnsupported) {
			if mt := m.unsupportedMountLocked(p, spec.Ref.Name); mt != nil {
				dv.mount = mt
				err = nil
			}
		}
		if err == nil {
			dv.retry = retry{}
			resolvedOnce = true
		} else {
			report := dv.retry.recordFailure(err, began)
			if report && !dv.usable() {
				m.reportFailureLocked(p, "FailedMount", "MountVolume.SetUp", source.Name, err)
			}
		}
		var due <-chan time.Time // Stays nil for a mounted volume that cannot change.
		switch {
		case !dv.usable() && !resolvedOnce:
			due = time.After(delays.Next())
		case !dv.usable():
			due = time.After(waitingLookupPeriod)
		case dv.mount.ref.Kind == volume.CSI, dv.mount.ref.Kind == volume.Local && m.resolver.Cluster != nil:
			due = time.After(mountedLookupPeriod)
		}
		p.changed.Fire()
		m.mu.Unlock()

		select {
		case <-ctx.Done():
			return
		case <-dv.lookupNow.C():
		case <-due:
		}
	}
}

// setSpecLocked links a desired volume, now resolved to spec, to its mount in the
// actual state, and runs the reconciler. The mount is new, or was found on disk.
// It fails where the pod would be given another volume than the one it asks for.
func (m *Manager) setSpecLocked(p *desiredPod, dv *desiredVolume, spec *volume.Spec) error {
	if err := checkVolumeMode(spec); err != nil {
		return err
	}
	if dv.mount != nil && dv.mount.ref != spec.Ref {
		if dv.mount.mayBeMounted() {
			return errors.New("its claim is now bound to another volume than the one mounted; delete the pod")
		}
		m.forgetMountLocked(dv.mount)
	}

	mt := m.actual.mountAt(p, spec.Ref)
	switch {
	case mt == nil:
		mt = m.actual.addMount(p, spec.Ref, Unmounted)
		if len(mt.volume.mounts) == 1 {
			mt.volume.retry = retry{} // The backoff of a failing unstage must not delay staging.
		}
	case mt.ref != spec.Ref && mt.spec == nil && mt.ref.Driver == "":
		// It was found on disk without its vol_data.json. The spec says what it is.
		unidentified := mt
		mt = m.addReconstructedMountLocked(p, spec.Ref, unidentified.state, unidentified.usable)
		mt.foundReadOnly = unidentified.foundReadOnly
		m.forgetMountLocked(unidentified)
	case mt.ref != spec.Ref:
		return fmt.Errorf("the pod's folder holds another volume named %q; delete the pod", spec.Ref.Name)
	case mt.spec != nil && (mt.spec.PV == nil) != (spec.PV == nil):
		return fmt.Errorf("a volume of the pod and the PersistentVolume of its claim are both named %q, and would be mixed up; rename the former", spec.Ref.Name)
	}

	if mt.spec == nil && mt.state == Uncertain {
		m.deferTokenRefreshLocked(mt, spec.Source)
	}
	isNew := mt.spec == nil
	dv.mount = mt
	mt.spec = spec
	m.setLabelsLocked(mt)
	mt.stale = true
	v := mt.volume
	v.reconstructed = false
	// A volume that may be staged stays in use, even if its driver no longer requires attaching.
	if v.staging == Unmounted || spec.Attachable {
		m.setAttachableLocked(v, spec.Attachable)
	}
	m.reconcileLocked(v)
	m.reportLabelConflictLocked(mt)
	if isNew {
		m.countLabelLocked(mt)
	}
	return nil
}

// forgetMountLocked drops a mount from both states without unmounting anything.
// Either nothing is mounted for it, or another entry has taken its place.
func (m *Manager) forgetMountLocked(mt *mount) {
	for _, dv := range mt.pod.volumes {
		if dv.mount == mt {
			dv.mount = nil
		}
	}
	m.actual.deleteMount(mt)
	m.reconcileLocked(mt.volume)
}

// deferTokenRefreshLocked delays the first refresh of a reconstructed volume that
// has a service account token. Nearly every pod has one, and requesting them all
// at once would delay the pods that have yet to start.
func (m *Manager) deferTokenRefreshLocked(mt *mount, source *v1.Volume) {
	isToken := func(p v1.VolumeProjection) bool { return p.ServiceAccountToken != nil }
	if source.Projected == nil || !slices.ContainsFunc(source.Projected.Sources, isToken) {
		return
	}
	mt.deferredUntil = time.Now().Add(max(tokenDelay, time.Until(m.lastDeferral)+tokenSpacing))
	m.lastDeferral = mt.deferredUntil
}

// endDeferrals refreshes a pod's deferred volumes now, because a container waits for them.
func (m *Manager) endDeferrals(p *desiredPod) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, mt := range m.actual.mountsOf(p) {
		if !mt.deferredUntil.IsZero() {
			mt.deferredUntil = time.Time{}
			m.reconcileLocked(mt.volume)
		}
	}
}

// podHasVolume reports whether the named volume may be mounted in a pod, also
// from before a restart of the agent.
func (m *Manager) podHasVolume(pod *v1.Pod, name string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.desired.pods[pod.UID]
	return p != nil && slices.ContainsFunc(m.actual.mountsOf(p), func(mt *mount) bool {
		return mt.ref.Name == name && mt.state != Unmounted
	})
}
