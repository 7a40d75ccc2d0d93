package workloads

import (
	"cmp"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"deckhand/agent/internal/pod/admission"
	"deckhand/agent/internal/pod/manifest"
	"deckhand/agent/internal/podstate"
)

// A strategy is how many pods a Deployment, a StatefulSet or a DaemonSet has, and how they are replaced.
type strategy struct {
	replicas, maxSurge, maxUnavailable int
	recreate, onDelete                 bool
	minReady, deadline                 time.Duration
	history                            int
}

func (s *state) strategy() strategy {
	var st strategy
	seconds := func(n int32) time.Duration { return podstate.Seconds(int64(n)) }
	scaled := func(value *intstr.IntOrString, roundUp bool) int {
		n, _ := intstr.GetScaledValueFromIntOrPercent(value, st.replicas, roundUp) // The manifest was validated.
		return n
	}
	switch s.Spec.Kind {
	case manifest.Deployment:
		spec := s.Spec.Deployment
		st = strategy{
			replicas: int(*spec.Replicas), minReady: seconds(spec.MinReadySeconds), deadline: seconds(*spec.ProgressDeadlineSeconds),
			history: int(*spec.RevisionHistoryLimit), recreate: spec.Strategy.Type == appsv1.RecreateDeploymentStrategyType,
		}
		if update := spec.Strategy.RollingUpdate; update != nil {
			st.maxSurge = scaled(update.MaxSurge, true)
			st.maxUnavailable = scaled(update.MaxUnavailable, false)
		}
	case manifest.StatefulSet:
		spec := s.Spec.StatefulSet
		st = strategy{
			replicas: int(*spec.Replicas), minReady: seconds(spec.MinReadySeconds), deadline: defaultProgressDeadline + seconds(spec.MinReadySeconds),
			history: int(*spec.RevisionHistoryLimit), onDelete: spec.UpdateStrategy.Type == appsv1.OnDeleteStatefulSetStrategyType,
		}
	default:
		spec := s.Spec.DaemonSet
		st = strategy{
			replicas: 1, minReady: seconds(spec.MinReadySeconds), deadline: defaultProgressDeadline + seconds(spec.MinReadySeconds),
			history: int(*spec.RevisionHistoryLimit), onDelete: spec.UpdateStrategy.Type == appsv1.OnDeleteDaemonSetStrategyType,
		}
		st.maxSurge = scaled(spec.UpdateStrategy.RollingUpdate.MaxSurge, true)
	}
	if st.maxSurge == 0 {
		st.maxUnavailable = max(st.maxUnavailable, 1)
	}
	if s.Stopped {
		st.replicas = 0
	}
	return st
}

// outdated reports whether a pod is due to be replaced. With OnDelete, only the command restart makes it so.
func (p *plan) outdated(pod podRecord) bool {
	target := p.target()
	if p.strategy().onDelete && target == p.latest() {
		return pod.Revision != target.Hash && pod.Created.Before(p.RestartedAt)
	}
	return pod.Revision != target.Hash
}

// conflicts reports whether a pod holds a host port or a ReadWriteOncePod claim that the target needs.
func (p *plan) conflicts(pod podRecord) bool {
	old := templatePod(p.Spec.Namespace, p.Spec.Name, p.revision(pod.Revision).Template)
	next := templatePod(p.Spec.Namespace, p.Spec.Name, p.target().Template)
	_, samePort := admission.PortConflict(admission.HostPorts(next), admission.HostPorts(old))
	return samePort || p.objects.shareExclusiveClaim(old, next)
}

// planReplicas plans a Deployment or a DaemonSet. Its bounds are those of Kubernetes' rolling update.
func (p *plan) planReplicas() {
	st := p.strategy()
	if st.replicas == 0 {
		p.retireAll(p.wantedPods())
		p.complete = true
		return
	}
	unstarted := p.Good != "" && !p.target().HadPods && !p.dataChangedSinceGood()
	if p.paused() && (unstarted || slices.ContainsFunc(p.wantedPods(), p.outdated)) {
		p.scalePaused(st)
		return
	}
	current := filter(p.wantedPods(), func(pod podRecord) bool { return !p.outdated(pod) })
	p.sortByDispensability(current)
	p.retireAll(current[:max(len(current)-st.replicas, 0)])
	current = current[max(len(current)-st.replicas, 0):]

	exclusive := slices.ContainsFunc(p.Pods, func(pod podRecord) bool {
		return (p.outdated(pod) || pod.Phase != wanted) && p.excludesNewPods(pod, st)
	})
	old := filter(p.wantedPods(), p.outdated)
	if exclusive {
		// The new pods are made once nothing is left of the old ones.
		if !slices.ContainsFunc(old, func(pod podRecord) bool { return !p.mayStopFirst(pod) }) {
			p.retireAll(old)
		}
		return
	}
	p.scaleDown(old, current, st)
	for range min(st.replicas-len(current), p.room(st)) {
		p.addPod(p.target().Hash, "", nil)
	}
	p.complete = len(filter(p.wantedPods(), p.outdated)) == 0 && len(filter(current, p.available)) == st.replicas
}

// excludesNewPods reports whether a pod that is on its way out must have gone before a new one is made.
func (p *plan) excludesNewPods(pod podRecord, st strategy) bool {
	return st.recreate || p.conflicts(pod)
}

// room returns how many more pods the strategy allows.
func (p *plan) room(st strategy) int {
	if st.maxSurge == 0 {
		return st.replicas - len(p.Pods) // The user has said that there is no room for one more, even while it stops.
	}
	return st.replicas + st.maxSurge - len(p.wantedPods())
}

// scalePaused follows replicas while an update is paused, and replaces no pod. Further pods are like the one that would be missed most.
func (p *plan) scalePaused(st strategy) {
	pods := p.wantedPods()
	p.sortByDispensability(pods)
	kept := pods[max(len(pods)-st.replicas-st.maxSurge, 0):]
	revision := p.Good
	if len(kept) > 0 {
		revision = kept[len(kept)-1].Revision
	}
	if !slices.ContainsFunc(kept, func(pod podRecord) bool { return pod.Revision != revision }) { // One version needs no surge.
		kept = kept[max(len(kept)-st.replicas, 0):]
	}
	p.retireAll(pods[:len(pods)-len(kept)])
	if slices.ContainsFunc(p.Pods, func(pod podRecord) bool { return pod.Phase != wanted && p.excludesNewPods(pod, st) }) {
		return
	}
	for range min(st.replicas-len(kept), p.room(st)) {
		p.addPod(revision, "", nil)
	}
}

// scaleDown retires as many old pods as the strategy allows.
func (p *plan) scaleDown(old, current []podRecord, st strategy) {
	minAvailable := st.replicas - st.maxUnavailable
	currentAvailable := len(filter(current, p.available))
	available := currentAvailable + len(filter(old, p.available))
	// A new pod that is not available frees no old one, so a broken version stops the update.
	remaining := len(old) + currentAvailable
	p.sortByDispensability(old)
	for _, pod := range old {
		serving := p.available(pod)
		if remaining <= minAvailable || serving && available <= minAvailable {
			return
		}
		if remaining <= st.replicas && !p.mayStopFirst(pod) {
			return
		}
		p.retire(pod)
		remaining--
		if serving {
			available--
		}
	}
}

// sortByDispensability puts first the pods that would be missed least: those that are
// not ready, then those of a revision that never proved good, then the newest.
func (p *plan) sortByDispensability(pods []podRecord) {
	worth := func(pod podRecord) (n int) {
		if p.ready(pod) {
			n += 2
		}
		if pod.Revision == p.Good {
			n++
		}
		return n
	}
	slices.SortStableFunc(pods, func(a, b podRecord) int { return cmp.Or(worth(a)-worth(b), b.Created.Compare(a.Created)) })
}
