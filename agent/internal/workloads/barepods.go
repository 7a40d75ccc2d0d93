package workloads

import (
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"deckhand/agent/internal/pod/manifest"
	"deckhand/agent/internal/pod/source"
	"deckhand/agent/internal/podstate"
)

// A barePod is the version of a Pod manifest that is in effect. The JSON names are the stored format.
type barePod struct {
	Pod    *v1.Pod         `json:"pod"`
	Origin podstate.Origin `json:"origin"`
	// Manifest is the hash of the manifest that Pod reflects. It differs from the
	// hash in Origin once only the labels have been edited.
	Manifest string `json:"manifest"`
	Stopped  bool   `json:"stopped,omitempty"`
	// HasRun is noted while an edit is held back, since the runtime may forget the containers in a reboot.
	HasRun bool `json:"hasRun,omitempty"`
}

// barePods are the bare Pods of one source, by namespace and name.
type barePods map[string]barePod

func podKey(pod *v1.Pod) string { return pod.Namespace + "/" + pod.Name }

// A barePlan is what to run of one source's bare Pods.
type barePlan struct {
	next barePods
	run  []source.Pod
	// pull has the new versions that wait for their images, and waiting says what each held pod waits for.
	pull    []*v1.Pod
	waiting map[string]string
}

// planBarePods keeps a pod whose labels alone were edited, and keeps a running one
// until its new version has all that it needs to start. It does no I/O.
func planBarePods(current barePods, report source.Report, seen observation) barePlan {
	p := barePlan{next: barePods{}, waiting: map[string]string{}}
	for key, old := range current {
		if report.Incomplete || slices.Contains(report.Unknown, old.Origin.File) {
			p.next[key] = old // The pod set leaves it alone too.
		}
	}
	for _, given := range report.Pods {
		key := podKey(given.Pod)
		old, known := current[key]
		next := barePod{Pod: given.Pod, Origin: given.Origin, Manifest: given.Origin.Hash, Stopped: old.Stopped}
		switch {
		case !known || old.Origin.Hash == given.Origin.Hash:
		case old.madeFrom(given):
			next = old
		case sameButForLabels(old, given):
			relabelled := *old.Pod
			relabelled.Labels = given.Labels
			next.Pod = &relabelled
			next.Origin = old.Origin
		case !old.Stopped && old.worthKeeping(seen.pods[old.Pod.UID]):
			p.pull = append(p.pull, given.Pod)
			if lacks := seen.lacks(given.Pod, nil); lacks != "" {
				p.waiting[key] = lacks
				next = old
				next.HasRun = old.hasRun(seen.pods[old.Pod.UID])
			}
		}
		next.Origin.File = given.Origin.File
		p.next[key] = next
		if !next.Stopped {
			p.run = append(p.run, source.Pod{Pod: next.Pod, Origin: next.Origin, Written: given.Written, HashWithoutUID: given.HashWithoutUID})
		}
	}
	return p
}

// madeFrom reports whether a manifest is the one that the pod last had, with or without the pod's own UID.
func (b barePod) madeFrom(given source.Pod) bool {
	return b.Manifest == given.Origin.Hash || b.Pod.UID == given.UID && given.HasHash(b.Manifest)
}

// worthKeeping reports whether a pod runs, or will again after a restart or a reboot.
// Just after the agent's start nothing is known of it, so it may.
func (b barePod) worthKeeping(snapshot *podstate.Snapshot) bool {
	return !observed(snapshot) || b.hasRun(snapshot) && !finished(snapshot)
}

func (b barePod) hasRun(snapshot *podstate.Snapshot) bool {
	return b.HasRun || snapshot != nil && len(snapshot.Observed.Instances) > 0
}

// finished reports whether a bare Pod has ended, other than to be restarted or replaced.
func finished(snapshot *podstate.Snapshot) bool {
	return ended(snapshot) && ptr.Deref(snapshot.Checkpoint.Termination, podstate.Termination{}).Cause != podstate.Deleted
}

// sameButForLabels reports whether an edit changes only labels, and the pod's containers
// cannot see them. A program that is given its labels may read them only as it starts.
func sameButForLabels(old barePod, given source.Pod) bool {
	if maps.Equal(old.Pod.Labels, given.Labels) || readsItsLabels(given.Pod) {
		return false
	}
	unlabelled := func(pod *v1.Pod, hash string) string {
		pod = pod.DeepCopy()
		pod.Labels = nil
		delete(pod.Annotations, podstate.AnnotationConfigHash)
		if string(pod.UID) == hash { // The manifest gives none.
			pod.UID = ""
		}
		return manifest.Hash(pod)
	}
	return unlabelled(old.Pod, old.Origin.Hash) == unlabelled(given.Pod, given.Origin.Hash)
}

// readsItsLabels reports whether the downward API gives a pod's containers any of its labels.
func readsItsLabels(pod *v1.Pod) bool {
	var fields []*v1.ObjectFieldSelector
	for c := range podstate.Containers(pod) {
		for _, variable := range c.Env {
			fields = append(fields, ptr.Deref(variable.ValueFrom, v1.EnvVarSource{}).FieldRef)
		}
	}
	for _, volume := range pod.Spec.Volumes {
		files := ptr.Deref(volume.DownwardAPI, v1.DownwardAPIVolumeSource{}).Items
		for _, projection := range ptr.Deref(volume.Projected, v1.ProjectedVolumeSource{}).Sources {
			files = slices.Concat(files, ptr.Deref(projection.DownwardAPI, v1.DownwardAPIProjection{}).Items)
		}
		for _, file := range files {
			fields = append(fields, file.FieldRef)
		}
	}
	return slices.ContainsFunc(fields, func(field *v1.ObjectFieldSelector) bool {
		return field != nil && strings.HasPrefix(field.FieldPath, "metadata.labels")
	})
}

// sameBarePods compares by hash, since a pod that was read from the record has other pointers.
func sameBarePods(a, b barePods) bool {
	return maps.EqualFunc(a, b, func(x, y barePod) bool {
		return x.Origin == y.Origin && x.Manifest == y.Manifest && x.Stopped == y.Stopped && x.HasRun == y.HasRun
	})
}
