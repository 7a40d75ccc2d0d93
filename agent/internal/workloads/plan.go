package workloads

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"

	"deckhand/agent/internal/pod/manifest"
	"deckhand/agent/internal/pod/why"
	"deckhand/agent/internal/podstate"
	"deckhand/internal/backoff"
)

const (
	// defaultProgressDeadline is a Deployment's default. It also serves the kinds that have no such field.
	defaultProgressDeadline = 10 * time.Minute
	// unprobedMinReady is how long a new pod with no readiness probe must run before it
	// replaces another. Such a pod is ready from its start, even if it is about to crash.
	unprobedMinReady = 2 * time.Second
	// maxPastPods is how many past pods of one workload keep their logs.
	maxPastPods = 10
	// maxNamePrefix is how much of a pod's name precedes its five random characters.
	maxNamePrefix = 58
	// evictionsForgottenAfter is how long a pod must have run for its eviction to have no back-off.
	evictionsForgottenAfter = 10 * time.Minute
)

// An observation is all that a plan is made from, besides the workload's state.
type observation struct {
	now time.Time
	// agentStarted is the earliest start of a progress deadline, so that time in
	// which the machine was off does not count against a version.
	agentStarted time.Time
	pods         map[types.UID]*podstate.Snapshot
	// drained has the pods that have been out of their Services for the drain time.
	drained map[types.UID]bool
	objects *Objects
	// images has the state of each set of images that was asked for, by [imagesKey].
	images map[string]pullState
	// No workload has adopted these. The pod set leaves the strays alone, and stops the orphans.
	strays, orphans []stray
}

// A plan is a workload's next state, and what the manager must do for it.
type plan struct {
	*state
	observation

	// pull is a pod whose images must be present before the update can go on.
	pull *v1.Pod
	// waitingFor says what the new version lacks, while the old one runs on because of that.
	waitingFor string
	// complete means that every pod is available, and none is due to be replaced.
	complete bool
	// failedLog is the log from which to fill in the Failure that this plan has made.
	failedLog string
	// wakeAt is when to plan again if nothing happens, or zero.
	wakeAt time.Time
}

// makePlan decides a workload's next step. It does no I/O and reads no clock.
func makePlan(current *state, seen observation) *plan {
	p := &plan{state: current.clone(), observation: seen}
	p.advanceLeavingPods()
	switch {
	case p.Removed:
		p.retireAll(p.wantedPods())
	case !p.allObserved():
		// Just after the agent's start, a pod that is serving would look unready.
		p.holdDeadlineAfterAgentStart()
	case p.awaitsStray():
	case p.Spec.Kind == manifest.Job:
		p.planJob()
	case p.Spec.Kind == manifest.CronJob:
		p.planCronJob()
	default:
		p.replaceEvicted()
		if p.Spec.Kind == manifest.StatefulSet {
			p.planStatefulSet()
		} else {
			p.planReplicas()
		}
		p.trackRollout()
	}
	p.pruneRevisions()
	return p
}

// reached reports whether a time has come. If not, the plan is made again when it has.
func (p *plan) reached(at time.Time) bool {
	if at.After(p.now) && (p.wakeAt.IsZero() || at.Before(p.wakeAt)) {
		p.wakeAt = at
	}
	return !at.After(p.now)
}

// wantedPods returns the pods that are not on their way out, oldest first.
func (p *plan) wantedPods() []podRecord {
	return filter(p.Pods, func(pod podRecord) bool { return pod.Phase == wanted })
}

func filter[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(item T) bool { return !keep(item) })
}

func (p *plan) allObserved() bool {
	return !slices.ContainsFunc(p.wantedPods(), func(pod podRecord) bool { return !observed(p.pods[pod.UID]) })
}

// observed reports whether a pod's worker has computed a status.
func observed(pod *podstate.Snapshot) bool { return pod != nil && pod.Pod.Status.Phase != "" }

// readySince returns when a pod became ready, and whether it is.
func readySince(pod *podstate.Snapshot) (time.Time, bool) {
	if pod == nil || pod.Stage != podstate.Active {
		return time.Time{}, false
	}
	condition := podstate.Condition(&pod.Pod.Status, v1.PodReady)
	if condition == nil || condition.Status != v1.ConditionTrue {
		return time.Time{}, false
	}
	return condition.LastTransitionTime.Time, true
}

func (p *plan) ready(pod podRecord) bool {
	_, ready := readySince(p.pods[pod.UID])
	return ready
}

// available reports whether a pod has been ready for minReadySeconds.
func (p *plan) available(pod podRecord) bool {
	since, ready := readySince(p.pods[pod.UID])
	if !ready {
		return false
	}
	minReady := p.strategy().minReady
	hasProbe := func(c v1.Container) bool { return c.ReadinessProbe != nil || c.StartupProbe != nil }
	if p.Good != "" && pod.Revision != p.Good && !slices.ContainsFunc(p.revision(pod.Revision).Template.Spec.Containers, hasProbe) {
		minReady = max(minReady, unprobedMinReady)
	}
	return minReady == 0 || p.reached(since.Add(minReady))
}

// ended reports whether a pod has stopped for good. One that was rejected, or stopped
// for the machine's shutdown, has not: the pod set runs it again.
func ended(pod *podstate.Snapshot) bool {
	if pod == nil || pod.Stage < podstate.Stopped {
		return false
	}
	end := pod.Checkpoint.Termination
	return end == nil || end.Cause != podstate.Rejected && end.Reason != podstate.ShutDown
}

// addPod records a new pod, and returns the record.
func (p *plan) addPod(revision string, job string, index *int32) *podRecord {
	p.Sequence++
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %d %d", p.Spec.Key(), p.Created.UnixNano(), p.Sequence))
	prefix := cmp.Or(job, p.Spec.Name) + "-"
	if p.Spec.Kind == manifest.Deployment {
		prefix += revision + "-"
	} else if index != nil {
		prefix += fmt.Sprintf("%d-", *index)
	}
	// As the API server does for generateName, so that the name is a valid host name.
	name := prefix[:min(len(prefix), maxNamePrefix)] + rand.SafeEncodeString(string(asciiOf(sum[16:21])))
	if p.Spec.Kind == manifest.StatefulSet {
		name = fmt.Sprintf("%s-%d", p.Spec.Name, *index)
	}
	p.revision(revision).HadPods = true
	uid := podUID(p.Spec.Key(), p.revision(revision).Version, index, hex.EncodeToString(sum[:uidNonceLength/2]))
	p.Pods = append(p.Pods, podRecord{Name: name, UID: uid, Revision: revision, Created: p.now, Index: index, Job: job})
	return &p.Pods[len(p.Pods)-1]
}

func asciiOf(random []byte) []byte {
	ascii := make([]byte, len(random))
	for i, b := range random {
		ascii[i] = b & 0x7f
	}
	return ascii
}

func (p *plan) record(uid types.UID) *podRecord {
	return &p.Pods[slices.IndexFunc(p.Pods, func(pod podRecord) bool { return pod.UID == uid })]
}

// retire starts a pod on its way out. One that may have traffic is drained first.
func (p *plan) retire(pod podRecord) {
	if p.ready(pod) && p.objects.selects(p.pods[pod.UID].Pod) {
		p.record(pod.UID).Phase = draining
	} else {
		p.record(pod.UID).Phase = deleted
	}
}

func (p *plan) retireAll(pods []podRecord) {
	for _, pod := range pods {
		p.retire(pod)
	}
}

// advanceLeavingPods deletes the pods that have drained, and moves those that have gone to the past.
func (p *plan) advanceLeavingPods() {
	var remaining []podRecord
	for _, pod := range p.Pods {
		if pod.Phase == deleted && p.pods[pod.UID] == nil {
			p.Past = append(p.Past, p.pastPod(pod))
			continue
		}
		if pod.Phase == draining && p.drained[pod.UID] {
			pod.Phase = deleted
		}
		remaining = append(remaining, pod)
	}
	p.Pods = remaining
	p.Past = p.Past[max(len(p.Past)-maxPastPods, 0):]
}

func (p *plan) pastPod(pod podRecord) PastPod {
	template := p.revision(pod.Revision).Template
	return PastPod{
		Name: pod.Name, UID: pod.UID, Job: pod.Job, Outcome: cmp.Or(pod.Outcome, outcomeDeleted), Ended: p.now,
		Container: cmp.Or(template.Annotations["kubectl.kubernetes.io/default-container"], template.Spec.Containers[0].Name),
	}
}

// replaceEvicted gives each pod that the node has ended a successor of the same revision.
// It backs off, since a pod that broke a limit of its own is likely to do so again.
func (p *plan) replaceEvicted() {
	for _, pod := range p.wantedPods() {
		if !ended(p.pods[pod.UID]) {
			continue
		}
		old := p.record(pod.UID)
		if old.EvictedAt.IsZero() {
			old.EvictedAt = p.now
		}
		if old.EvictedAt.Sub(old.Created) > evictionsForgottenAfter {
			old.Evictions = 0
		}
		evictions := old.Evictions
		if p.reached(old.EvictedAt.Add(backoff.Policy{Initial: 10 * time.Second, Max: 5 * time.Minute}.Delay(evictions))) {
			old.Phase = deleted
			old.Outcome = cmp.Or(p.pods[pod.UID].Pod.Status.Reason, "Failed")
			p.addPod(pod.Revision, "", pod.Index).Evictions = evictions + 1
		}
	}
}

// mayStopFirst reports whether an old pod may stop before its successor has started.
// A pod that works may not, until the target's images and objects are present.
func (p *plan) mayStopFirst(old podRecord) bool {
	if old.Revision != p.Good && !p.ready(old) {
		return true
	}
	target := p.target()
	next := templatePod(p.Spec.Namespace, p.Spec.Name, target.Template)
	p.pull = next
	p.waitingFor = p.lacks(next, target.ClaimTemplates)
	return p.waitingFor == ""
}

// lacks says what a pod would have to wait for if it started now, or returns "".
func (o observation) lacks(pod *v1.Pod, claimTemplates []string) string {
	if missing := o.objects.Missing(pod, claimTemplates); len(missing) > 0 {
		return missing[0]
	}
	switch pull := o.images[imagesKey(pod)]; {
	case pull.done:
		return ""
	case pull.problem != "":
		return pull.problem
	default:
		return "its images are being pulled"
	}
}

// trackRollout notes the progress of an update, and ends one that is complete or has missed its deadline.
func (p *plan) trackRollout() {
	strategy := p.strategy()
	latest := p.latest()
	updated := filter(p.wantedPods(), func(pod podRecord) bool { return pod.Revision == latest.Hash })
	available := len(filter(updated, p.available))
	if p.complete && strategy.replicas > 0 && p.target() == latest {
		p.Rollout = nil
		latest.Failure = nil
		if available == strategy.replicas {
			p.Good = latest.Hash
		}
	}
	if p.Rollout == nil {
		return
	}
	stuck := slices.IndexFunc(updated, func(pod podRecord) bool { return !p.available(pod) })
	// A wait for an image, for an old pod to stop, for replicas or for the user is not the new version's fault.
	waiting := stuck < 0 || p.paused()
	most := min(p.Rollout.Available, len(updated)) // Pods that return after a scale-down are progress again.
	if available > most || most < p.Rollout.Available || waiting != p.Rollout.Waiting {
		p.Rollout = &rollout{Available: max(available, most), At: p.now, Waiting: waiting}
	}
	began := slices.MaxFunc([]time.Time{p.Rollout.At, p.agentStarted}, time.Time.Compare)
	if waiting || !p.reached(began.Add(strategy.deadline)) {
		return
	}
	failure := &Failure{Cause: "its pod has not started"}
	if snapshot := p.pods[updated[stuck].UID]; snapshot != nil {
		explanation := why.Pod(snapshot, "", p.now)
		failure.Cause = explanation.Summary
		p.failedLog = explanation.LogPath
	}
	// An earlier version may not understand, or may damage, data that a later one has written.
	failure.Undone = p.Good != "" && p.Good != latest.Hash && !p.dataChangedSinceGood()
	latest.Failure = failure
	p.Rollout = nil
}

// holdDeadlineAfterAgentStart stops an update's deadline while a pod from before the agent's start has no status, as
// when the runtime comes up late. A newer pod does not stop it, or one that is evicted again and again would never miss it.
func (p *plan) holdDeadlineAfterAgentStart() {
	unknown := func(pod podRecord) bool { return !pod.Created.After(p.agentStarted) && !observed(p.pods[pod.UID]) }
	if p.Rollout != nil && !p.Rollout.Waiting && slices.ContainsFunc(p.wantedPods(), unknown) {
		p.Rollout = &rollout{Available: p.Rollout.Available, At: p.now, Waiting: true}
	}
}

func (p *plan) dataChangedSinceGood() bool {
	good := p.revision(p.Good)
	return slices.ContainsFunc(p.Revisions, func(r Revision) bool { return r.Number > good.Number && p.mayHaveChangedData(r) })
}

// mayHaveChangedData counts other volumes than claims only for a StatefulSet, whose kind says that they hold its state.
func (p *plan) mayHaveChangedData(r Revision) bool {
	return r.HadPods && (r.writesClaims() || p.Spec.Kind == manifest.StatefulSet && r.writesHostData())
}

// pruneRevisions drops the oldest revisions that are beyond the history limit and not in use.
func (p *plan) pruneRevisions() {
	limit := 0
	if !p.runsJobs() {
		limit = p.strategy().history
	}
	excess := len(p.Revisions) - 1 - limit
	if excess <= 0 {
		return
	}
	inUse := map[string]bool{p.Good: true, p.latest().Hash: true}
	for _, pod := range p.Pods {
		inUse[pod.Revision] = true
	}
	for _, job := range p.Jobs {
		inUse[job.Revision] = inUse[job.Revision] || job.Finished.IsZero()
	}
	good := p.revision(p.Good)
	for _, r := range p.Revisions { // They are the evidence against going back.
		inUse[r.Hash] = inUse[r.Hash] || good != nil && r.Number > good.Number && p.mayHaveChangedData(r)
	}
	p.Revisions = slices.DeleteFunc(p.Revisions, func(r Revision) bool {
		drop := excess > 0 && !inUse[r.Hash]
		if drop {
			excess--
		}
		return drop
	})
}
