package volumemanager

import (
	"context"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"deckhand/internal/rmtree"
)

// Release removes from the desired state a pod whose containers are gone for good,
// and returns once no volume is mounted in its folder. Shared volumes are unstaged
// afterwards. waiting, if set, is told of each new failure that holds it up. If ctx
// ends first, the teardown goes on, and the error says what it waits for. The
// kubelet's counterpart is WaitForUnmount.
func (m *Manager) Release(ctx context.Context, uid types.UID, waiting func(cause string)) error {
	if err := m.reconstructUnknownPod(uid); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.desired.ensurePod(uid)
	if !p.released {
		p.release()
		for _, mt := range m.actual.mountsOf(p) {
			// The unmount inherits neither the backoff nor the place in line of a mount.
			mt.retry = retry{}
			mt.lastAttempt = time.Time{}
			if mt.cancelFSGroup != nil {
				mt.cancelFSGroup()
			}
			m.reconcileLocked(mt.volume)
		}
		p.changed.Fire()
	}
	var lastCause string
	for m.actual.hasMounts(p) {
		if err := ctx.Err(); err != nil {
			mt := m.actual.mountsOf(p)[0]
			cause, _ := m.mountCauseLocked(mt)
			return fmt.Errorf("volume %q: %s: %w", mt.ref.Name, cause, err)
		}
		changed := p.changed.Next()
		cause := m.unmountCauseLocked(p)
		m.mu.Unlock()
		if cause != lastCause && waiting != nil {
			waiting(cause)
		}
		lastCause = cause
		select {
		case <-ctx.Done():
		case <-changed:
		}
		m.mu.Lock()
	}
	return nil
}

// unmountCauseLocked says why one of a pod's unmounts has failed, or returns "".
func (m *Manager) unmountCauseLocked(p *desiredPod) string {
	for _, mt := range m.actual.mountsOf(p) {
		if cause, failed := m.mountCauseLocked(mt); failed {
			return fmt.Sprintf("volume %q: %s", mt.ref.Name, cause)
		}
	}
	return ""
}

// Mounted reports whether any of the given pods may still have a volume mounted, or
// has left one staged. While that holds, the CSI drivers' pods are still needed. A volume
// that another pod has left staged counts only during the first attempt to unstage it,
// since a failure may last. With no pods given, all such volumes count.
func (m *Manager) Mounted(uids []types.UID) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, v := range m.actual.volumes {
		if len(v.mounts) > 0 || v.staging == Unmounted {
			continue
		}
		firstAttempt := v.operation != "" && v.retry.err == nil
		if len(uids) == 0 || firstAttempt || slices.Contains(uids, v.lastPod) {
			return true
		}
	}
	return slices.ContainsFunc(uids, func(uid types.UID) bool {
		p := m.desired.pods[uid]
		return p != nil && m.actual.hasMounts(p)
	})
}

// RemovePodDir deletes the folder of a pod that has no volumes left, and
// forgets the pod. It fails if anything is still mounted in there.
func (m *Manager) RemovePodDir(uid types.UID) error {
	if err := m.reconstructUnknownPod(uid); err != nil {
		return err
	}
	m.mu.Lock()
	p := m.desired.ensurePod(uid)
	hasVolumes := m.actual.hasMounts(p) || (!p.released && len(p.volumes) > 0)
	if !hasVolumes {
		p.released = true // So that nothing is mounted in the folder while it is deleted.
	}
	m.mu.Unlock()
	if hasVolumes {
		return fmt.Errorf("pod %s still has volumes", uid)
	}

	if err := rmtree.Remove(m.root.Pod(uid)); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.desired.deletePod(p)
	return nil
}
