package workloads

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"deckhand/agent/internal/pod/manifest"
	"deckhand/agent/internal/pod/why"
	"deckhand/agent/internal/podstate"
	"deckhand/internal/backoff"
)

// clockCheck is the longest that a CronJob waits without reading the clock, which may be set meanwhile.
const clockCheck = time.Minute

// planJob plans a Job. It runs once for each template that its manifest has had.
func (p *plan) planJob() {
	if len(p.Jobs) == 0 || p.Jobs[0].Revision != p.latest().Hash {
		p.retireAll(p.wantedPods())
		if len(p.Pods) > 0 {
			return
		}
		p.Jobs = []Job{{Name: p.Spec.Name, Revision: p.latest().Hash, Created: p.now}}
	}
	job := &p.Jobs[0]
	p.runJob(job, p.Spec.Job)
	if p.expired(*job, p.Spec.Job) {
		job.Expired = true
		p.Past = nil
	}
}

func (p *plan) podsOf(job string) []podRecord {
	return filter(p.Pods, func(pod podRecord) bool { return pod.Job == job })
}

func (p *plan) expired(job Job, spec *batchv1.JobSpec) bool {
	ttl := spec.TTLSecondsAfterFinished
	return !job.Finished.IsZero() && ttl != nil && p.reached(job.Finished.Add(podstate.Seconds(int64(*ttl))))
}

// runJob counts the pods that have ended, decides whether the job has finished, and starts the pods that it needs.
func (p *plan) runJob(job *Job, spec *batchv1.JobSpec) {
	active := p.countEndedPods(job) // A lost job is finished, and may still have pods.
	if !job.Finished.IsZero() {
		if p.Stopped {
			p.retireAll(active)
		}
		return
	}
	suspended := p.Stopped || ptr.Deref(spec.Suspend, false)
	if suspended {
		job.Started = time.Time{}
	} else if job.Started.IsZero() {
		job.Started = p.now
	}
	complete := job.Succeeded > 0 && len(active) == 0
	if spec.Completions != nil {
		complete = job.Succeeded >= *spec.Completions
	}
	var restarts int32
	for _, pod := range active {
		restarts += p.restartsOnFailure(pod)
	}
	switch {
	case complete:
	case job.Failed > *spec.BackoffLimit: // The last pod that failed is the cause.
		job.Reason = batchv1.JobReasonBackoffLimitExceeded
	case restarts >= max(*spec.BackoffLimit, 1):
		job.Reason = batchv1.JobReasonBackoffLimitExceeded
		p.blameOneOf(job, active)
	case !suspended && spec.ActiveDeadlineSeconds != nil && p.reached(job.Started.Add(podstate.Seconds(*spec.ActiveDeadlineSeconds))):
		job.Reason = batchv1.JobReasonDeadlineExceeded
		p.blameOneOf(job, active)
	case suspended:
		p.retireAll(active)
		return
	default:
		p.scaleJob(job, spec, active)
		return
	}
	job.Finished = p.now
	p.retireAll(active)
}

// blameOneOf makes a pod the cause of a job's failure: the one that was restarted most, or else the oldest.
func (p *plan) blameOneOf(job *Job, pods []podRecord) {
	if len(pods) == 0 {
		return
	}
	pod := slices.MaxFunc(pods, func(a, b podRecord) int { return cmp.Compare(p.restartsOnFailure(a), p.restartsOnFailure(b)) })
	p.blame(job, pod)
}

func (p *plan) blame(job *Job, pod podRecord) {
	job.Cause, job.CausePod = why.Pod(p.pods[pod.UID], "", p.now).Summary, pod.UID
}

// restartsOnFailure returns how often a pod's containers were restarted after a failure.
func (p *plan) restartsOnFailure(record podRecord) (restarts int32) {
	pod := p.pods[record.UID].Pod
	for c := range podstate.Containers(pod) {
		status := podstate.ContainerStatus(&pod.Status, c.Name)
		if status != nil && c.Role != podstate.Sidecar && pod.Spec.RestartPolicy == v1.RestartPolicyOnFailure {
			restarts += status.RestartCount
		}
	}
	return restarts
}

// countEndedPods counts each ended pod of a job and deletes it. Both are in the same record, so
// no pod is counted twice, and none that has ended is given to the pod set again. It returns the other pods.
func (p *plan) countEndedPods(job *Job) (active []podRecord) {
	for _, pod := range p.podsOf(job.Name) {
		snapshot := p.pods[pod.UID]
		if pod.Phase != wanted {
			continue
		}
		if !ended(snapshot) {
			active = append(active, pod)
			continue
		}
		record := p.record(pod.UID)
		record.Phase = deleted
		record.Outcome = string(snapshot.Pod.Status.Phase)
		if snapshot.Pod.Status.Phase != v1.PodSucceeded {
			job.Failed++
			job.LastFailure = p.now
			p.blame(job, pod)
			continue
		}
		job.Succeeded++
		if pod.Index != nil {
			job.CompletedIndexes = append(slices.Clip(job.CompletedIndexes), *pod.Index)
		}
	}
	return active
}

func (p *plan) scaleJob(job *Job, spec *batchv1.JobSpec, active []podRecord) {
	want := int(*spec.Parallelism)
	if spec.Completions != nil {
		want = min(want, int(*spec.Completions-job.Succeeded))
	} else if job.Succeeded > 0 { // The work queue is empty.
		want = min(want, len(active))
	}
	if len(active) >= want {
		p.retireAll(active[want:])
		return
	}
	if !p.reached(job.LastFailure.Add(backoff.Policy{Initial: 10 * time.Second, Max: 6 * time.Minute}.Delay(int(job.Failed)))) {
		return
	}
	// A pod that is being stopped may still be working.
	working := filter(p.podsOf(job.Name), func(pod podRecord) bool { return pod.Outcome == "" })
	taken := map[int32]bool{}
	for _, index := range job.CompletedIndexes {
		taken[index] = true
	}
	for _, pod := range working {
		taken[ptr.Deref(pod.Index, -1)] = true
	}
	next := int32(0)
	for range want - len(working) {
		var index *int32
		if *spec.CompletionMode == batchv1.IndexedCompletion {
			for taken[next] {
				next++
			}
			taken[next] = true
			index = new(next)
		}
		p.addPod(job.Revision, job.Name, index)
	}
}

// planCronJob runs a CronJob's jobs, starts the one that is due, and drops those beyond its history limits.
func (p *plan) planCronJob() {
	spec := p.Spec.CronJob
	for i := range p.Jobs {
		job := &p.Jobs[i]
		// There is no Job object to edit, so the manifest resumes one that was made suspended.
		if job.Spec != nil && ptr.Deref(job.Spec.Suspend, false) && !ptr.Deref(spec.JobTemplate.Spec.Suspend, false) {
			job.Spec = new(*job.Spec)
			job.Spec.Suspend = nil
		}
		p.runJob(job, p.specOf(*job))
	}
	if due := p.dueTime(); !due.IsZero() && !p.Stopped && !ptr.Deref(spec.Suspend, false) && p.makeRoomForJob() {
		p.LastSchedule = due
		p.addJob(fmt.Sprintf("%s-%d", p.Spec.Name, due.Unix()/60), p.now)
	}
	succeeded, failed := *spec.SuccessfulJobsHistoryLimit, *spec.FailedJobsHistoryLimit
	for i, job := range slices.Backward(slices.Clone(p.Jobs)) {
		if job.Finished.IsZero() || len(p.podsOf(job.Name)) > 0 {
			continue
		}
		room := &succeeded
		if job.Reason != "" {
			room = &failed
		}
		*room--
		if *room < 0 || p.expired(job, p.specOf(job)) {
			p.Jobs = slices.Delete(p.Jobs, i, i+1)
			p.Past = slices.DeleteFunc(p.Past, func(pod PastPod) bool { return pod.Job == job.Name })
		}
	}
}

// addJob adds a job of a CronJob, and returns its name, which has a suffix if the given one is taken.
func (s *state) addJob(name string, now time.Time) string {
	unique := name
	for n := 2; slices.ContainsFunc(s.Jobs, func(job Job) bool { return job.Name == unique }); n++ {
		unique = fmt.Sprintf("%s-%d", name, n)
	}
	spec := s.Spec.CronJob.JobTemplate.Spec
	spec.Template = v1.PodTemplateSpec{} // The revision has it.
	s.Jobs = append(s.Jobs, Job{Name: unique, Revision: s.latest().Hash, Created: now, Spec: &spec})
	return unique
}

// specOf returns the spec by which a CronJob's job runs.
func (s *state) specOf(job Job) *batchv1.JobSpec {
	return cmp.Or(job.Spec, &s.Spec.CronJob.JobTemplate.Spec) // A lost job has none.
}

// dueTime returns the latest scheduled time that has not had its job and is within the
// starting deadline, or zero. However many were missed, only that one is made up for.
func (p *plan) dueTime() (due time.Time) {
	spec := p.Spec.CronJob
	schedule, err := manifest.Schedule(spec)
	if err != nil { // Its time zone has gone from the machine. The status says so.
		return time.Time{}
	}
	after := slices.MaxFunc([]time.Time{p.Created, p.LastSchedule}, time.Time.Compare)
	if deadline := spec.StartingDeadlineSeconds; deadline != nil {
		// A job is always started a little after its time.
		after = slices.MaxFunc([]time.Time{after, p.now.Add(-podstate.Seconds(*deadline) - time.Second)}, time.Time.Compare)
	}
	// A clock that was set from 1970 leaves decades to step through, so the recent past is tried first.
	for _, window := range []time.Duration{time.Hour, 32 * 24 * time.Hour} {
		if recent := p.now.Add(-window); recent.After(after) && !schedule.Next(recent.Local()).After(p.now) {
			after = recent
			break
		}
	}
	for next := schedule.Next(after.Local()); !next.IsZero() && p.reached(next); next = schedule.Next(next) {
		due = next
	}
	p.reached(p.now.Add(clockCheck))
	return due
}

// makeRoomForJob applies the concurrency policy, and reports whether a job may start now.
func (p *plan) makeRoomForJob() bool {
	running := func(job Job) bool { return job.Finished.IsZero() }
	switch p.Spec.CronJob.ConcurrencyPolicy {
	case batchv1.AllowConcurrent:
		return true
	case batchv1.ReplaceConcurrent:
		p.retireAll(p.wantedPods())
		p.Jobs = slices.DeleteFunc(p.Jobs, running)
	}
	return len(p.Pods) == 0 && !slices.ContainsFunc(p.Jobs, running)
}
