package volumemanager

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
)

type verb int

const (
	idle verb = iota
	unpublish
	unstage
	stage
	publish
)

// A step is a volume's next operation or, if idle, the time at which to look again.
type step struct {
	verb  verb
	mount *mount // whose spec serves, for stage
	at    time.Time
}

// facts are what a volume's next step depends on, besides the volume.
type facts struct {
	now          time.Time
	sourcesReady bool
	attached     bool
}

// next decides on a volume that has no operation in flight. It changes nothing.
func next(v *nodeVolume, f facts) step {
	var wait step
	due := func(at time.Time) bool {
		if at.After(f.now) && (wait.at.IsZero() || at.Before(wait.at)) {
			wait.at = at
		}
		return !at.After(f.now)
	}
	for _, mt := range v.mounts {
		if mt.pod.released && mt.doing == "" && due(mt.retry.notBefore) {
			return step{verb: unpublish, mount: mt}
		}
	}
	if len(v.mounts) == 0 && v.staging != Unmounted && (f.sourcesReady || !v.leftover) && due(v.retry.notBefore) {
		return step{verb: unstage}
	}
	for _, mt := range v.mounts {
		switch {
		case !mt.desired(), mt.doing != "", obstacle(mt, f) != "", !due(mt.heldUntil):
		case v.ref.Shared && v.staging != Mounted:
			if due(v.retry.notBefore) {
				return step{verb: stage, mount: mt}
			}
		case mt.state != Mounted, mt.stale, mt.retry.err != nil:
			if due(mt.retry.notBefore) {
				return step{verb: publish, mount: mt}
			}
		case !mt.refreshAt.IsZero() && due(mt.refreshAt):
			return step{verb: publish, mount: mt}
		}
	}
	return wait
}

// obstacle tells what a desired mount waits for, other than its own operations.
func obstacle(mt *mount, f facts) string {
	v := mt.volume
	if mt.spec.Attachable && v.staging != Mounted && !f.attached {
		return "waiting for the cluster to attach it to this node"
	}
	if mt.state == Unmounted && mt.spec.PV != nil && slices.Contains(mt.spec.PV.Spec.AccessModes, v1.ReadWriteOncePod) &&
		slices.ContainsFunc(v.mounts, func(other *mount) bool { return other != mt && (other.state != Unmounted || other.doing != "") }) {
		return "it is ReadWriteOncePod, and another pod has it"
	}
	return ""
}

func (m *Manager) facts(v *nodeVolume) facts {
	return facts{time.Now(), m.sourcesReady, v.announced && m.attached.Has(v.ref.UniqueName())}
}

// reconcile starts a volume's next operation, if it has one. The lock is held.
// It is called after every change to the volume, its mounts or their pods.
func (m *Manager) reconcile(v *nodeVolume) {
	if !m.active() || m.volumes[v.ref] != v {
		return
	}
	for _, mt := range slices.Clone(v.mounts) {
		if mt.pod.released && mt.state == Unmounted && mt.doing == "" {
			mt.drop()
		}
	}
	if v.doing != "" {
		return
	}
	s := next(v, m.facts(v))
	v.wakeAt(s.at, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.reconcile(v)
	})
	switch s.verb {
	case unpublish:
		m.unpublish(s.mount)
	case unstage:
		m.unstage(v)
	case stage:
		m.stage(v, s.mount.spec)
	case publish:
		m.publish(s.mount)
	case idle:
		if len(v.mounts) == 0 && v.staging == Unmounted {
			m.setAttachable(v, false)
			delete(m.volumes, v.ref)
		}
	}
}

func (m *Manager) reconcileAll() {
	for _, v := range m.volumes {
		m.reconcile(v)
	}
}

// SourcesReady tells that every pod has been given to [Manager.SetPod] or will
// be released, so that staged volumes which no pod has may go.
func (m *Manager) SourcesReady() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.sourcesReady {
		m.sourcesReady = true
		m.reconcileAll()
	}
}
