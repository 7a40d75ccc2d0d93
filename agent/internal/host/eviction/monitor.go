package eviction

import (
	"context"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/podstate"
	"deckhand/internal/fdlimit"
	"deckhand/internal/sleep"
	"deckhand/internal/wake"
)

const (
	// maxInterval is the longest time between two measurements, and minInterval the shortest.
	maxInterval, minInterval = 10 * time.Second, 100 * time.Millisecond
	// leakRate is the fastest growth of memory usage, in bytes a second, that polling
	// notices in time. The kernel does not notify while a leak only displaces page cache.
	leakRate = 1 << 30
	// notifierSlack is how far a notifier's level may drift before it is set anew.
	notifierSlack = 16 << 20
	// notifierOvershoot makes sure that the threshold is crossed when the kernel notifies.
	notifierOvershoot = 1 << 20
	// minGracePeriod is the kubelet's grace period for a hard eviction. It bounds the
	// preStop hook; the stop signal is always followed by 2 s.
	minGracePeriod = time.Second
	// settleTime lets the runtime and the kernel finish freeing what was removed.
	settleTime = time.Second
	// layerStatsTimeout covers the period at which a runtime sizes writable layers.
	layerStatsTimeout = 12 * time.Second
)

// A monitor watches the thresholds of one node condition, and evicts one pod at a
// time while one of them is due. Its state belongs to its goroutine.
type monitor struct {
	*Manager
	condition  v1.NodeConditionType
	thresholds []*threshold
	notified   wake.Signal // by the kernel

	lastCrossed  time.Time
	victim       *victim            // the last evicted pod, until what it held is free
	overdue      map[types.UID]bool // victims that are no longer waited for; see forgetOverdue
	holdUntil    time.Time          // no pod is evicted before this
	notifiers    map[Signal]notifier
	loggedErrors map[string]string // the text of each error as last logged
}

// A notifier is a request to the kernel to tell when memory usage reaches mark.
type notifier struct {
	mark   int64
	cancel context.CancelFunc
}

func newMonitor(manager *Manager, condition v1.NodeConditionType, thresholds []*threshold) *monitor {
	return &monitor{
		Manager: manager, condition: condition, thresholds: thresholds,
		notifiers: map[Signal]notifier{}, loggedErrors: map[string]string{}, overdue: map[types.UID]bool{},
	}
}

func (m *monitor) run(ctx context.Context) {
	for {
		m.observe(ctx)
		t := m.due()
		m.followVictim(ctx, t)
		if t != nil && m.victim == nil && !time.Now().Before(m.holdUntil) {
			m.reclaimOrEvict(ctx, t)
		}
		m.setNotifiers(ctx)
		began := time.Now()
		select {
		case <-ctx.Done():
			return
		case <-time.After(m.nextInterval()):
		case <-m.notified.C():
			sleep.For(ctx, minInterval/10-time.Since(began)) // The kernel may notify without a break.
		}
	}
}

// observe measures the signals, and updates the thresholds and the node condition.
func (m *monitor) observe(ctx context.Context) {
	levels := map[Signal]Level{}
	for _, t := range m.thresholds {
		level, known := levels[t.signal]
		if !known {
			var err error
			level, err = m.Meter.Level(ctx, t.signal)
			if err != nil {
				level = Level{} // An unknown level crosses no threshold.
			}
			m.logOnce(ctx, "Cannot measure a signal, so its thresholds are not enforced", t.signal, err)
			levels[t.signal] = level
		}
		t.observe(level, time.Now())
		if !t.crossedAt.IsZero() {
			m.lastCrossed = time.Now()
		}
	}
	crossed := slices.ContainsFunc(m.thresholds, func(t *threshold) bool { return !t.crossedAt.IsZero() })
	m.setPressure(m.condition, crossed || !m.lastCrossed.IsZero() && time.Since(m.lastCrossed) < m.Config.EvictionPressureTransitionPeriod.Duration)
	m.recreateOptedIn()
}

// logOnce logs an error, unless it is the same as the last one about that signal.
// The text only serves to keep repeats out of the log.
func (m *monitor) logOnce(ctx context.Context, what string, signal Signal, err error) {
	if key := what + string(signal); err == nil {
		delete(m.loggedErrors, key)
	} else if m.loggedErrors[key] != err.Error() && ctx.Err() == nil {
		m.loggedErrors[key] = err.Error()
		klog.FromContext(ctx).Error(err, what, "signal", signal)
	}
}

// due returns the most urgent threshold that calls for an eviction, or nil.
func (m *monitor) due() *threshold {
	for _, t := range m.thresholds {
		if t.due {
			return t
		}
	}
	return nil
}

// reclaimOrEvict collects garbage if a disk is short, and evicts one pod if that is
// not enough. Where an eviction would not help or might hit the wrong pod, it sets holdUntil instead.
func (m *monitor) reclaimOrEvict(ctx context.Context, t *threshold) {
	node := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: m.Config.NodeName}}
	m.Events.AnnotatedEvent(node, nil, v1.EventTypeWarning, "EvictionThresholdMet", fmt.Sprintf("Attempting to reclaim %s", t.signal.resource()))
	disk := m.condition == v1.NodeDiskPressure
	// The runtime is asked before garbage is collected. If it is down, the collection
	// fails, and no pod must be evicted for that, even if the runtime is back by then.
	runtimeErr := m.PingRuntime(ctx)
	if disk {
		m.collectGarbage(ctx, t)
	}
	m.logOnce(ctx, "An eviction threshold is crossed, but no pod can be stopped until the runtime answers", t.signal, runtimeErr)
	retry := maxInterval
	if !disk && t.hard {
		retry = settleTime // The node may run out at any moment.
	}
	if runtimeErr != nil {
		m.holdUntil = time.Now().Add(retry)
		return
	}
	ranked, err := m.rank(ctx, t.signal)
	m.logOnce(ctx, "Cannot measure every pod", t.signal, err)
	m.observe(ctx) // An eviction needs a second reading, and the ranking took a while.
	switch {
	case !t.due || ctx.Err() != nil:
		return
	case fdlimit.Reached(err): // The agent is out of descriptors, so the ranking may be wrong.
		m.holdUntil = time.Now().Add(settleTime)
		return
	case len(ranked) == 0:
		m.logOnce(ctx, "An eviction threshold is crossed, but no pod may be evicted", t.signal, fmt.Errorf("short since %s", t.crossedAt.Format(time.RFC3339)))
		m.holdUntil = time.Now().Add(retry)
		return
	case time.Since(t.crossedAt) < layerStatsTimeout && slices.ContainsFunc(ranked, func(c candidate) bool { return !c.AsOf.IsZero() && c.AsOf.Before(t.crossedAt) }):
		m.holdUntil = time.Now().Add(2 * settleTime) // Stats from before the disk filled would rank the wrong pod first.
		return
	}
	m.evictForPressure(ctx, t, ranked[0])
}

// evictForPressure evicts a pod because of a threshold, and starts to wait for the effect.
func (m *monitor) evictForPressure(ctx context.Context, t *threshold, first candidate) {
	grace := minGracePeriod
	if !t.hard {
		grace = podstate.GracePeriod(first.Pod)
		if limit := m.Config.EvictionMaxPodGracePeriod; limit >= 0 {
			grace = min(grace, podstate.Seconds(int64(limit)))
		}
	}
	termination := podstate.Termination{Disruption: v1.PodReasonTerminationByKubelet, Deadline: time.Now().Add(max(grace, minGracePeriod))}
	var annotations map[string]string
	termination.Message, annotations = explain(t, first)
	m.evict(ctx, first.Snapshot, string(t.signal), termination, annotations)
	m.victim = newVictim(first.Pod.UID, termination.Deadline, t, first.Total)
}

// collectGarbage returns once the space that it freed shows in t's level.
func (m *monitor) collectGarbage(ctx context.Context, t *threshold) {
	imageFS := slices.ContainsFunc(m.thresholds, func(t *threshold) bool { return t.due && (t.signal == ImageSpace || t.signal == ImageInodes) })
	removed := m.Reclaim(ctx, imageFS)
	m.commit(ctx, t.signal) // Pods and their workers delete files too.
	// A runtime may answer before it has deleted the files.
	began := time.Now()
	for removed && t.due && time.Since(began) < freeTimeout {
		before := t.level.Available
		sleep.For(ctx, settleTime)
		m.commit(ctx, t.signal)
		m.observe(ctx)
		if t.level.Available <= before || ctx.Err() != nil {
			return
		}
	}
}

func (m *monitor) commit(ctx context.Context, signal Signal) {
	err := m.Meter.Commit(ctx, signal)
	m.logOnce(ctx, "Cannot make a file system show its freed space", signal, err)
}

// headroom returns how far a signal is from its nearest threshold that is not
// crossed, and its level. If there is no such threshold, the level is unknown.
func (m *monitor) headroom(signal Signal) (least int64, level Level) {
	for _, t := range m.thresholds {
		if room := t.level.Available - t.value.Of(t.level.Capacity); t.signal == signal && t.level.Capacity > 0 && room >= 0 && (level.Capacity == 0 || room < least) {
			least, level = room, t.level
		}
	}
	return least, level
}

// setNotifiers asks the kernel to tell when memory usage reaches the next threshold.
func (m *monitor) setNotifiers(ctx context.Context) {
	for _, signal := range []Signal{Memory, PodsMemory} {
		room, level := m.headroom(signal)
		mark := level.Capacity - level.Available + level.Cache + room + notifierOvershoot
		old, set := m.notifiers[signal]
		if drift := max(mark-old.mark, old.mark-mark); level.Capacity == 0 || set && drift < max(notifierSlack, room/8) {
			continue
		}
		if set {
			old.cancel()
		}
		armed, cancel := context.WithCancel(ctx)
		m.notifiers[signal] = notifier{mark, cancel}
		err := m.Meter.Notify(armed, signal, mark, m.notified.Fire)
		m.logOnce(ctx, "The kernel will not announce a shortage of memory, so it is only polled", signal, err)
		if fdlimit.Reached(err) { // The next measurement tries again.
			cancel()
			delete(m.notifiers, signal)
		}
	}
}

// nextInterval returns how long it is until the next measurement. The closer
// memory is to a threshold, the shorter that is.
func (m *monitor) nextInterval() time.Duration {
	interval := maxInterval
	until := func(at time.Time) {
		if d := time.Until(at); d > 0 {
			interval = min(interval, d)
		}
	}
	for _, t := range m.thresholds {
		if !t.crossedAt.IsZero() {
			until(t.crossedAt.Add(t.grace))
		}
	}
	until(m.holdUntil)
	until(m.lastCrossed.Add(m.Config.EvictionPressureTransitionPeriod.Duration))
	for _, signal := range []Signal{Memory, PodsMemory} {
		if room, level := m.headroom(signal); level.Capacity > 0 && room/leakRate < int64(maxInterval/time.Second) {
			interval = min(interval, time.Duration(float64(room)/leakRate*float64(time.Second)))
		}
	}
	if m.victim != nil {
		interval = min(interval, 2*minInterval)
	}
	return max(interval, minInterval)
}
