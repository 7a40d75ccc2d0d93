package volumemanager

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"deckhand/volumemanager/internal/volume"
)

// statsWait is how long after its start a measurement is waited for. One that
// hangs therefore delays a single request, and is never started a second time.
const statsWait = time.Second

// longestTurn keeps a folder with a dead mount inside from holding up the measuring of others.
const longestTurn = 10 * time.Second

// VolumeStats are the figures of one of a pod's volumes. A figure that is not known is nil.
type VolumeStats struct {
	stats.VolumeStats
	// Ephemeral volumes count towards the pod's ephemeral storage.
	Ephemeral bool
	// Problems are what the driver finds wrong with the volume.
	Problems []string
}

// A sample is a mount's last measurement.
type sample struct {
	usage *volume.Usage
	began time.Time
	done  chan struct{} // nil unless one is being taken
}

// Stats returns the figures of all pods' volumes, sorted by name. Those older
// than maxAge are measured again; where that takes long, the old ones serve.
// Nothing is measured unless it is asked for.
func (m *Manager) Stats(ctx context.Context, maxAge time.Duration) map[types.UID][]VolumeStats {
	var pending []sample
	m.mu.Lock()
	for _, p := range m.pods {
		for _, mt := range p.mounts {
			if mt.desired() && mt.usable && mt.sample.done == nil && time.Since(mt.sample.began) >= maxAge && m.active() {
				m.measure(mt)
			}
			if mt.sample.done != nil {
				pending = append(pending, mt.sample)
			}
		}
	}
	m.mu.Unlock()
	for _, s := range pending {
		select {
		case <-s.done:
		case <-ctx.Done():
		case <-time.After(time.Until(s.began.Add(statsWait))):
		}
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	all := map[types.UID][]VolumeStats{}
	for uid, p := range m.pods {
		for name, u := range p.uses {
			if mt := u.mount; mt != nil && mt.desired() && mt.sample.usage != nil {
				all[uid] = append(all[uid], statsOf(name, mt))
			}
		}
		slices.SortFunc(all[uid], func(a, b VolumeStats) int { return strings.Compare(a.Name, b.Name) })
	}
	return all
}

func statsOf(name string, mt *mount) VolumeStats {
	s := VolumeStats{VolumeStats: stats.VolumeStats{Name: name, FsStats: mt.sample.usage.FsStats},
		Ephemeral: onRootDisk(mt.spec), Problems: mt.sample.usage.Problems}
	if claim := mt.spec.Claim; claim != nil {
		s.PVCRef = &stats.PVCReference{Namespace: claim.Namespace, Name: claim.Name}
	}
	return s
}

func onRootDisk(spec *volume.Spec) bool {
	return spec.Source.ConfigMap != nil || (spec.Source.EmptyDir != nil && spec.Source.EmptyDir.Medium == v1.StorageMediumDefault)
}

func (m *Manager) measure(mt *mount) {
	ctx, spec, done := m.ctx, mt.spec, make(chan struct{})
	mt.sample.began, mt.sample.done = time.Now(), done
	m.running.Go(func() {
		defer close(done)
		if spec.Ref.Kind == volume.EmptyDir && onRootDisk(spec) { // It may hold millions of files.
			m.diskTurns <- struct{}{}
			yield := sync.OnceFunc(func() { <-m.diskTurns })
			defer yield()
			defer time.AfterFunc(longestTurn, yield).Stop()
		}
		usage, err := m.plugins[spec.Ref.Kind].Measure(ctx, spec)
		if err != nil {
			klog.FromContext(ctx).V(2).Info("Cannot measure a volume", "pod", klog.KObj(spec.Pod), "volume", spec.Source.Name, "err", err)
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		if usage != nil {
			usage.Time = metav1.Now()
			if len(usage.Problems) > 0 && (mt.sample.usage == nil || !slices.Equal(usage.Problems, mt.sample.usage.Problems)) {
				m.options.Events.Event(spec.Pod, v1.EventTypeWarning, "VolumeConditionAbnormal",
					"Volume "+spec.Source.Name+": "+strings.Join(usage.Problems, "; "))
			}
		}
		mt.sample.usage, mt.sample.done = usage, nil
	})
}
