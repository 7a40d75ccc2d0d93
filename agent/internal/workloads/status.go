package workloads

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"deckhand/agent/internal/pod/manifest"
	"deckhand/agent/internal/pod/why"
	"deckhand/agent/internal/podstate"
)

// A Phase sums up a workload in one word.
type Phase string

// The phases of a workload.
const (
	Progressing Phase = "Progressing" // its pods are not yet as its manifest says
	Ready       Phase = "Ready"
	Complete    Phase = "Complete"  // a Job or a Pod has succeeded
	Scheduled   Phase = "Scheduled" // a CronJob waits for its time, or runs
	Stopped     Phase = "Stopped"   // by the command stop, or by spec.suspend
	Failed      Phase = "Failed"
	Undone      Phase = "Undone" // the last good revision runs in the place of a failed one
)

// A Status is a workload or a bare Pod as the operator's commands show it.
type Status struct {
	Kind      string    `json:"kind"`
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	File      string    `json:"file"`
	Created   time.Time `json:"created,omitzero"`
	Phase     Phase     `json:"phase"`
	// Message completes a sentence that begins with the workload's name.
	Message string `json:"message"`
	// For a Job, Desired counts completions.
	Desired int `json:"desired"`
	Ready   int `json:"ready"`
	Updated int `json:"updated"`

	// Pods has the names of its pods, the one most worth a look first.
	Pods []string `json:"pods,omitempty"`
	// Deleted has those of Pods that will be in Past once they have gone, oldest first. Their containers
	// may have gone already. It leaves out a pod whose name a successor has taken.
	Deleted   []PastPod  `json:"deletedPods,omitempty"`
	Past      []PastPod  `json:"pastPods,omitempty"`
	Revisions []Revision `json:"revisions,omitempty"`
	// Good is the number of the last revision whose pods were all available, or 0.
	Good     int       `json:"goodRevision,omitempty"`
	Jobs     []Job     `json:"jobs,omitempty"`
	Schedule string    `json:"schedule,omitempty"`
	Next     time.Time `json:"next,omitzero"`
	// Failing says why the latest pod of a Job failed, or the latest job of a CronJob.
	Failing string `json:"failing,omitempty"`
	// FailedPod has the log that goes with Failing.
	FailedPod *PastPod `json:"-"`
	// Warnings name the Secrets and ConfigMaps that its pods need, and that have changed or gone.
	Warnings []string `json:"warnings,omitempty"`
}

// Data is a Secret or a ConfigMap, without its values.
type Data struct {
	Kind      string   `json:"kind"`
	Namespace string   `json:"namespace"`
	Name      string   `json:"name"`
	Keys      []string `json:"keys"`
}

// An Overview is all that the manager knows.
type Overview struct {
	Node string `json:"node"`
	// Workloads has the bare Pods too.
	Workloads []Status `json:"workloads"`
	Claims    []Claim  `json:"claims"`
	Data      []Data   `json:"data"`
	// Manifests has the SHA-256 of each manifest that is in effect, by its absolute path or its URL.
	Manifests map[string]string `json:"manifests"`
	// Problem is why changes cannot be recorded.
	Problem string `json:"problem,omitempty"`
}

// Overview describes the workloads as they are now.
func (m *Manager) Overview(ctx context.Context) (Overview, error) {
	return ask(ctx, m, func(l *loop) (Overview, error) {
		overview := Overview{Node: l.Node, Claims: l.claims(), Manifests: map[string]string{}}
		for name, data := range l.objects.data {
			overview.Data = append(overview.Data, Data{name.kind, name.namespace, name.name, slices.Sorted(maps.Keys(data))})
		}
		slices.SortFunc(overview.Data, func(a, b Data) int { return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name)) })
		if l.problem != nil {
			overview.Problem = l.problem.Error()
		}
		for _, key := range slices.Sorted(maps.Keys(l.plans)) {
			overview.Workloads = append(overview.Workloads, l.statusOf(l.plans[key]))
		}
		snapshots := map[string]*podstate.Snapshot{}
		for _, snapshot := range l.Pods.AllSnapshots() {
			if other := snapshots[podKey(snapshot.Pod)]; other == nil || other.Stage > snapshot.Stage {
				snapshots[podKey(snapshot.Pod)] = snapshot
			}
		}
		for _, from := range l.Sources {
			for name, digest := range l.reports[from].Digests {
				if from == podstate.FromFile {
					name, _ = filepath.Abs(name) // It fails only without a working folder.
				}
				overview.Manifests[name] = digest
			}
			for _, key := range slices.Sorted(maps.Keys(l.bare[from])) {
				overview.Workloads = append(overview.Workloads, l.statusOfPod(l.bare[from][key], snapshots[key]))
			}
		}
		return overview, nil
	})
}

func (l *loop) statusOf(p *plan) Status {
	status := Status{
		Kind: string(p.Spec.Kind), Namespace: p.Spec.Namespace, Name: p.Spec.Name, File: p.Spec.File, Created: p.Created,
		Past: p.Past, Revisions: p.Revisions, Jobs: p.Jobs,
	}
	// Wanted pods come before leaving ones, then unready before ready, then new before old.
	pods := slices.Clone(p.Pods)
	slices.Reverse(pods)
	wantedPods := filter(pods, func(pod podRecord) bool { return pod.Phase == wanted })
	unready := filter(wantedPods, func(pod podRecord) bool { return !p.ready(pod) })
	leaving := filter(pods, func(pod podRecord) bool { return pod.Phase != wanted })
	for _, pod := range slices.Concat(unready, filter(wantedPods, p.ready), leaving) {
		status.Pods = append(status.Pods, pod.Name)
		if snapshot := p.pods[pod.UID]; snapshot != nil && pod.Phase == wanted {
			status.Warnings = append(status.Warnings, l.warningsOf(snapshot)...)
		}
	}
	for _, pod := range p.Pods {
		hasItsName := func(other podRecord) bool { return other.Name == pod.Name }
		if pod.Phase == deleted && !slices.ContainsFunc(wantedPods, hasItsName) {
			status.Deleted = append(status.Deleted, p.pastPod(pod))
		}
	}
	if p.Spec.Kind == manifest.CronJob { // Its next pod would need them.
		status.Warnings = append(status.Warnings, l.objects.Missing(templatePod(p.Spec.Namespace, p.Spec.Name, p.Spec.Template()), nil)...)
	}
	trouble := ""
	if len(unready) > 0 && observed(p.pods[unready[0].UID]) {
		trouble = ": " + why.Pod(p.pods[unready[0].UID], "", p.now).Summary
	}
	switch p.Spec.Kind {
	case manifest.Job:
		p.describeJob(&status, trouble)
	case manifest.CronJob:
		p.describeCronJob(&status)
	default:
		status.Desired = p.strategy().replicas
		status.Ready = len(wantedPods) - len(unready)
		status.Updated = len(filter(wantedPods, func(pod podRecord) bool { return pod.Revision == p.latest().Hash }))
		p.describeRollout(&status, trouble)
	}
	switch {
	case p.Removed:
		status.set(Progressing, "is being removed")
	case p.Stopped && len(p.Pods) > 0:
		status.set(Progressing, "is stopping")
	case p.Stopped:
		status.set(Stopped, "is stopped; deckhand start starts it")
	}
	return status
}

// failedPod returns the pod that a job's cause speaks of, or nil if its log is not among the past pods'.
func (s *Status) failedPod(job Job) *PastPod {
	for _, pod := range slices.Concat(s.Past, s.Deleted) {
		if pod.UID == job.CausePod {
			return &pod
		}
	}
	return nil
}

func (s *Status) set(phase Phase, format string, args ...any) {
	s.Phase = phase
	s.Message = fmt.Sprintf(format, args...)
}

func (p *plan) describeRollout(status *Status, trouble string) {
	latest := p.latest()
	if good := p.revision(p.Good); good != nil {
		status.Good = good.Number
	}
	switch failure := latest.Failure; {
	case failure != nil && failure.Undone:
		status.set(Undone, "runs revision %d again, because revision %d missed its deadline: %s", status.Good, latest.Number, failure.Cause)
	case failure != nil && status.Good != 0 && status.Good != latest.Number:
		status.set(Failed, "missed its deadline with revision %d, which is not undone because it may have changed a claim's data, or other stored data: %s", latest.Number, failure.Cause)
	case failure != nil:
		status.set(Failed, "missed its deadline with revision %d: %s", latest.Number, failure.Cause)
	case p.waitingFor != "":
		status.set(Progressing, "keeps its old pods until revision %d can start: %s", latest.Number, p.waitingFor)
	case p.complete && len(p.wantedPods()) == len(p.Pods):
		status.set(Ready, "is ready, with %d of %d pods at revision %d", status.Updated, status.Desired, latest.Number)
	case p.Rollout != nil && p.paused():
		status.set(Progressing, "is paused in revision %d, with %d of %d pods updated%s", latest.Number, status.Updated, status.Desired, trouble)
	case p.Rollout != nil || p.complete:
		status.set(Progressing, "is rolling out revision %d, with %d of %d pods updated%s", latest.Number, status.Updated, status.Desired, trouble)
	default:
		status.set(Progressing, "has %d of %d pods ready%s", status.Ready, status.Desired, trouble)
	}
}

func (p *plan) describeJob(status *Status, trouble string) {
	status.Desired = int(ptr.Deref(p.Spec.Job.Completions, 1))
	if len(p.Jobs) == 0 || p.Jobs[0].Revision != p.latest().Hash {
		status.set(Progressing, "waits for the pods of its last run to stop")
		return
	}
	job := p.Jobs[0]
	status.Ready = int(job.Succeeded)
	if job.Finished.IsZero() || job.Reason != "" {
		status.Failing, status.FailedPod = job.Cause, status.failedPod(job)
	}
	switch {
	case job.Reason != "":
		status.set(Failed, "has failed (%s): %s", job.Reason, job.Cause)
	case !job.Finished.IsZero():
		status.set(Complete, "is complete")
	case ptr.Deref(p.Spec.Job.Suspend, false):
		status.set(Stopped, "is suspended")
	case trouble == "" && job.Cause != "":
		status.set(Progressing, "has %d of %d completions, after %d failed: %s", job.Succeeded, status.Desired, job.Failed, job.Cause)
	default:
		status.set(Progressing, "has %d of %d completions%s", job.Succeeded, status.Desired, trouble)
	}
}

func (p *plan) describeCronJob(status *Status) {
	spec := p.Spec.CronJob
	status.Schedule = strings.TrimSpace(spec.Schedule + " " + ptr.Deref(spec.TimeZone, ""))
	schedule, err := manifest.Schedule(spec)
	if err != nil {
		status.set(Failed, "cannot be scheduled: %v", err)
		return
	}
	status.Next = schedule.Next(p.now)
	status.Desired = int(ptr.Deref(spec.JobTemplate.Spec.Completions, 1))
	var last Job
	for _, job := range p.Jobs {
		if job.Finished.After(last.Finished) {
			last = job
		}
	}
	switch {
	case ptr.Deref(spec.Suspend, false):
		status.set(Stopped, "is suspended")
	case last.Reason != "":
		status.Failing, status.FailedPod = cmp.Or(last.Cause, last.Reason), status.failedPod(last)
		status.set(Scheduled, "is scheduled, and its last job %s has failed (%s): %s", last.Name, last.Reason, last.Cause)
	case status.Next.IsZero():
		status.set(Scheduled, "has a schedule that never comes")
	default:
		status.set(Scheduled, "runs next at %s", status.Next.Format(time.RFC3339))
	}
}

// JobStatuses returns the jobs of a CronJob, each as a workload.
func (s Status) JobStatuses() (all []Status) {
	for _, job := range s.Jobs {
		status := Status{Kind: "Job", Namespace: s.Namespace, Name: job.Name, File: s.File, Created: job.Created, Desired: s.Desired, Ready: int(job.Succeeded)}
		switch {
		case job.Reason != "":
			status.set(Failed, "has failed (%s): %s", job.Reason, job.Cause)
		case job.Finished.IsZero():
			status.set(Progressing, "is running")
		default:
			status.set(Complete, "is complete")
		}
		all = append(all, status)
	}
	return all
}

func (l *loop) statusOfPod(bare barePod, snapshot *podstate.Snapshot) Status {
	status := Status{Kind: "Pod", Namespace: bare.Pod.Namespace, Name: bare.Pod.Name, File: bare.Origin.File, Desired: 1}
	if snapshot != nil {
		status.Pods = []string{bare.Pod.Name}
		status.Warnings = l.warningsOf(snapshot)
	}
	_, ready := readySince(snapshot)
	current := observed(snapshot) && snapshot.Checkpoint.Origin.Hash == bare.Origin.Hash && !l.awaitsRestart(snapshot)
	switch waiting := l.heldPods[podKey(bare.Pod)]; {
	case bare.Stopped && snapshot == nil:
		status.set(Stopped, "is stopped; deckhand start starts it")
	case bare.Stopped:
		status.set(Progressing, "is stopping")
	case waiting != "":
		status.set(Progressing, "keeps its old version until the new one can start: %s", waiting)
		status.Warnings = append(status.Warnings, "its manifest was edited, and the new version cannot start yet: "+waiting)
	case !current:
		status.set(Progressing, "is starting")
	default:
		status.Phase = Progressing
		_, status.Message, _ = strings.Cut(why.Pod(snapshot, "", time.Now()).Summary, " ")
		if ready {
			status.Phase = Ready
			status.Ready = 1
		} else if finished(snapshot) && snapshot.Pod.Status.Phase == v1.PodSucceeded {
			status.Phase = Complete
		} else if finished(snapshot) {
			status.Phase = Failed
		}
	}
	return status
}

// warningsOf names the objects that a running pod needs and that have gone, and
// those that have changed since a container read them.
func (l *loop) warningsOf(snapshot *podstate.Snapshot) (warnings []string) {
	pod := snapshot.Pod
	if pod.Status.Phase != v1.PodRunning {
		return nil
	}
	for _, missing := range l.objects.Missing(pod, nil) {
		warnings = append(warnings, fmt.Sprintf("pod %s could not start again: %s", pod.Name, missing))
	}
	for _, ref := range referencesOf(pod) {
		running := cmp.Or(podstate.ContainerStatus(&pod.Status, ref.container), &v1.ContainerStatus{}).State.Running
		// A status has whole seconds.
		if running != nil && running.StartedAt.Add(time.Second).Before(l.versions[ref.object.String()].Changed) {
			warnings = append(warnings, fmt.Sprintf("container %s of pod %s started before %s changed; deckhand restart gives it the new values", ref.container, pod.Name, ref.object))
		}
	}
	slices.Sort(warnings)
	return slices.Compact(warnings)
}

// awaitsRestart reports whether a bare Pod's snapshot is from before the command restart.
func (l *loop) awaitsRestart(snapshot *podstate.Snapshot) bool {
	before, restarted := l.restarted[snapshot.Pod.UID]
	return restarted && snapshot.Checkpoint.StartTime.Equal(before)
}
