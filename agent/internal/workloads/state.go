package workloads

import (
	"cmp"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/pod/manifest"
)

// A state is all that is recorded of one workload: what Kubernetes keeps in the
// object's status, its ReplicaSets and its pods. The JSON names are the stored format.
//
// A state is never changed once it is in effect. [state.clone] gives one to change.
type state struct {
	Spec    *manifest.Workload `json:"spec"`
	Created time.Time          `json:"created"`
	// Removed means that no manifest has it any more. The record stays until its pods have gone.
	Removed bool `json:"removed,omitempty"`
	// Stopped and RestartedAt are set by the commands stop and restart.
	Stopped     bool      `json:"stopped,omitempty"`
	RestartedAt time.Time `json:"restartedAt,omitzero"`

	// Revisions are oldest first. The last is the one that the manifest asks for.
	Revisions []Revision `json:"revisions"`
	// Good is the hash of the last revision whose pods were all available.
	Good string `json:"good,omitempty"`
	// Rollout is set until the last revision is complete or has failed.
	Rollout *rollout `json:"rollout,omitempty"`

	Pods []podRecord `json:"pods,omitempty"`
	// Sequence counts the pods ever made, so that each gets a name and a UID of its own.
	Sequence int       `json:"sequence"`
	Past     []PastPod `json:"past,omitempty"` // oldest first

	Jobs         []Job     `json:"jobs,omitempty"` // oldest first
	LastSchedule time.Time `json:"lastSchedule,omitzero"`
}

// A Version is all that decides what a workload's pods are like.
type Version struct {
	Template    *v1.PodTemplateSpec `json:"template"`
	RestartedAt string              `json:"restartedAt,omitempty"`
	// ServiceName and ClaimTemplates are a StatefulSet's.
	ServiceName    string   `json:"serviceName,omitempty"`
	ClaimTemplates []string `json:"claimTemplates,omitempty"`
}

// A Revision is a version in a workload's history.
type Revision struct {
	Version
	Number  int       `json:"number"`
	Hash    string    `json:"hash"`
	Created time.Time `json:"created"`
	// HadPods means that a pod was made of it, which may have written to its claims.
	HadPods bool     `json:"hadPods,omitempty"`
	Failure *Failure `json:"failure,omitempty"`
}

// A Failure is the evidence of a revision that missed its progress deadline.
type Failure struct {
	Cause string   `json:"cause"`
	Log   []string `json:"log,omitempty"`
	// Undone means that the last good revision runs in its place.
	Undone bool `json:"undone,omitempty"`
}

// A rollout is the progress of an update.
type rollout struct {
	// Available is the most pods of the new revision that have been available, up to the number that it has now.
	Available int `json:"available"`
	// Waiting means that no deadline runs: the update is paused, or none of its new pods is known to be unavailable.
	Waiting bool `json:"waiting,omitempty"`
	// At is when either last changed.
	At time.Time `json:"at"`
}

// A podPhase is how far a pod is on its way out. It only moves forward.
type podPhase string

const (
	wanted   podPhase = ""
	draining podPhase = "draining" // it leaves its Services, and still runs
	deleted  podPhase = "deleted"  // the pod set stops and removes it
)

// A podRecord is one pod of a workload, from before it is started until nothing is left of it.
type podRecord struct {
	Name     string    `json:"name"`
	UID      types.UID `json:"uid"`
	Revision string    `json:"revision"`
	Created  time.Time `json:"created"`
	Phase    podPhase  `json:"phase,omitempty"`
	// Index is a StatefulSet's ordinal, or an Indexed Job's completion index.
	Index   *int32 `json:"index,omitempty"`
	Job     string `json:"job,omitempty"`
	Outcome string `json:"outcome,omitempty"` // of one that has ended by itself
	// Evictions counts its predecessors that were evicted soon after they started.
	Evictions int       `json:"evictions,omitempty"`
	EvictedAt time.Time `json:"evictedAt,omitzero"`
}

// outcomeDeleted is the outcome of a past pod that did not end by itself.
const outcomeDeleted = "Deleted"

// A PastPod is a pod that has gone, and of which the end of the log is kept.
type PastPod struct {
	Name    string    `json:"name"`
	UID     types.UID `json:"uid"`
	Job     string    `json:"job,omitempty"`
	Outcome string    `json:"outcome"`
	Ended   time.Time `json:"ended"`
	// Container is its default container.
	Container string `json:"container"`
}

// A Job is one run of a Job's or a CronJob's template.
type Job struct {
	Name      string    `json:"name"`
	Revision  string    `json:"revision"`
	Created   time.Time `json:"created"`
	Started   time.Time `json:"started,omitzero"` // zero while it is suspended
	Finished  time.Time `json:"finished,omitzero"`
	Succeeded int32     `json:"succeeded,omitempty"`
	Failed    int32     `json:"failed,omitempty"`
	// CompletedIndexes are an Indexed Job's.
	CompletedIndexes []int32   `json:"completedIndexes,omitempty"`
	LastFailure      time.Time `json:"lastFailure,omitzero"`
	// Cause says why its latest failed pod failed, and Reason why the Job did.
	Cause  string `json:"cause,omitempty"`
	Reason string `json:"reason,omitempty"`
	// CausePod is the pod that Cause speaks of.
	CausePod types.UID `json:"causePod,omitempty"`
	// Spec is that of a CronJob's job as it was made, without the pod template. Later edits do not reach it.
	Spec *batchv1.JobSpec `json:"spec,omitempty"`
	// Expired means that its time to live is over. It is remembered so that it does not run again.
	Expired bool `json:"expired,omitempty"`
}

func (s *state) clone() *state {
	c := *s
	c.Revisions = slices.Clone(s.Revisions)
	c.Pods = slices.Clone(s.Pods)
	c.Past = slices.Clone(s.Past)
	c.Jobs = slices.Clone(s.Jobs)
	return &c
}

// revision returns the revision with that hash, or nil.
func (s *state) revision(hash string) *Revision {
	for i := range s.Revisions {
		if s.Revisions[i].Hash == hash {
			return &s.Revisions[i]
		}
	}
	return nil
}

// latest returns the revision that the manifest asks for.
func (s *state) latest() *Revision { return &s.Revisions[len(s.Revisions)-1] }

// target returns the revision that should run: the latest, unless that was undone.
func (s *state) target() *Revision {
	if failure := s.latest().Failure; failure != nil && failure.Undone {
		return cmp.Or(s.revision(s.Good), s.latest())
	}
	return s.latest()
}

func (s *state) paused() bool { return s.Spec.Deployment != nil && s.Spec.Deployment.Paused }

func (s *state) runsJobs() bool {
	return s.Spec.Kind == manifest.Job || s.Spec.Kind == manifest.CronJob
}

// revise makes the version in the spec the latest revision, if it is not that already.
func (s *state) revise(now time.Time) {
	version := Version{Template: s.Spec.Template()}
	if !s.RestartedAt.IsZero() {
		version.RestartedAt = s.RestartedAt.UTC().Format(time.RFC3339Nano)
	}
	if set := s.Spec.StatefulSet; set != nil {
		version.ServiceName = set.ServiceName
		for _, claim := range set.VolumeClaimTemplates {
			version.ClaimTemplates = append(version.ClaimTemplates, claim.Name)
		}
	}
	next := Revision{Version: version, Number: 1, Hash: manifest.Hash(&version)[:10], Created: now}
	if len(s.Revisions) > 0 {
		if s.paused() || s.latest().Hash == next.Hash {
			return
		}
		next.Number = s.latest().Number + 1
	}
	if earlier := s.revision(next.Hash); earlier != nil {
		next.HadPods = earlier.HadPods
	}
	s.Revisions = append(slices.DeleteFunc(s.Revisions, func(r Revision) bool { return r.Hash == next.Hash }), next)
	if !s.runsJobs() {
		s.Rollout = &rollout{At: now, Waiting: true}
	}
}
