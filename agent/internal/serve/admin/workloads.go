package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/pod/why"
	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/runtime/logs"
	"deckhand/agent/internal/workloads"
	"deckhand/agent/internal/workloads/services"
	"deckhand/internal/explain"
)

// overviewTimeout bounds the wait for the workloads, so that why answers even while they cannot.
const overviewTimeout = 10 * time.Second

var errNoWorkloads = errors.New("this command is for a node with no cluster and a folder of manifests; in a cluster, use kubectl")

// Workloads is all that the node's manifests have become.
type Workloads struct {
	workloads.Overview
	Services []services.Status `json:"services"`
	// Folder is the agent's staticPodPath.
	Folder string `json:"folder"`
}

// awaitWorkloads is like workloads, but gives an agent that has only just started time to find its pods.
func (s *Server) awaitWorkloads(r *http.Request) (Workloads, error) {
	if s.Workloads == nil {
		return Workloads{}, errNoWorkloads
	}
	select {
	case <-s.Pods.Discovered():
	case <-time.After(overviewTimeout):
	}
	return s.workloads(r)
}

func (s *Server) workloads(r *http.Request) (Workloads, error) {
	if s.Workloads == nil {
		return Workloads{}, errNoWorkloads
	}
	select {
	case <-s.Pods.Discovered():
	default:
		return Workloads{}, errors.New("the agent is waiting for the container runtime; deckhand why says more")
	}
	ctx, cancel := context.WithTimeout(r.Context(), overviewTimeout)
	defer cancel()
	overview, err := s.Workloads.Overview(ctx)
	return Workloads{Overview: overview, Services: s.Services(), Folder: s.ManifestPath}, err
}

func (s *Server) command(r *http.Request) (job string, err error) {
	if s.Workloads == nil {
		return "", errNoWorkloads
	}
	var command workloads.Command
	if err := json.NewDecoder(r.Body).Decode(&command); err != nil {
		return "", err
	}
	return s.Workloads.Do(r.Context(), command)
}

func (s *Server) deleteClaim(r *http.Request) (struct{}, error) {
	if s.Workloads == nil {
		return struct{}{}, errNoWorkloads
	}
	return struct{}{}, s.Workloads.DeleteClaim(r.Context(), types.NamespacedName{Namespace: r.FormValue("namespace"), Name: r.FormValue("name")})
}

func (s *Server) pastLog(r *http.Request) (string, error) {
	if s.Workloads == nil {
		return "", errNoWorkloads
	}
	return s.Workloads.PastLog(r.Context(), types.UID(r.FormValue("uid")), r.FormValue("container"))
}

// podsOf returns a workload's pods, the one most worth a look first.
func (s *Server) podsOf(status workloads.Status) (all []*podstate.Snapshot) {
	for _, name := range status.Pods {
		if pod := s.Pods.Lookup(status.Namespace, name); pod != nil {
			all = append(all, pod)
		}
	}
	return all
}

// podOfWorkload returns a pod of the workload that a request names: a running one, if there is any.
func (s *Server) podOfWorkload(r *http.Request, notAPod error) (*podstate.Snapshot, error) {
	all, _ := s.workloads(r) // Without them, the name is not a workload's.
	status, err := all.Find(r.FormValue("namespace"), r.FormValue("name"))
	if err != nil && (s.Workloads == nil || !strings.Contains(r.FormValue("name"), "/")) {
		return nil, notAPod
	} else if err != nil {
		return nil, err
	}
	pods := s.podsOf(status)
	if len(pods) == 0 {
		return nil, fmt.Errorf("%s has no pod now: it %s", status.Ref(), status.Message)
	}
	return pods[max(slices.IndexFunc(pods, func(pod *podstate.Snapshot) bool { return pod.Observed.AnyAlive() }), 0)], nil
}

// healthy reports whether a workload is as its manifest asks, or on its way there with no failure.
func healthy(status workloads.Status) bool {
	switch status.Phase {
	case workloads.Failed, workloads.Undone:
		return false
	case workloads.Progressing:
		return status.Kind == "Job" && status.Failing == ""
	default:
		return status.Failing == ""
	}
}

// explainWorkload explains a workload, with the evidence of the pod that holds it up.
func (s *Server) explainWorkload(ctx context.Context, status workloads.Status) explain.Explanation {
	answer := explain.Explanation{Summary: status.Namespace + "/" + status.Ref() + " " + status.Message, Healthy: healthy(status)}
	pods := s.podsOf(status)
	for i, pod := range pods {
		explanation := why.Pod(pod, "", time.Now())
		answer.Evidence = append(answer.Evidence, "Pod "+explanation.Summary)
		if i == 0 && !explanation.Healthy {
			answer.Advice = explanation.Advice
			answer.Log = logs.LastLines(explanation.LogPath)
		}
	}
	for _, past := range slices.Backward(status.Past) {
		answer.Evidence = append(answer.Evidence, fmt.Sprintf("Past pod %s: %s at %s", past.Name, past.Outcome, past.Ended.Local().Format(time.DateTime)))
	}
	if past := status.FailedPod; past != nil && status.Failing != "" && answer.Log == nil {
		ctx, cancel := context.WithTimeout(ctx, overviewTimeout)
		defer cancel()
		text, _ := s.Workloads.PastLog(ctx, past.UID, past.Container) // It may never have started.
		lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
		answer.Log = lines[max(len(lines)-10, 0):]
	}
	if n := len(status.Revisions); n > 0 && status.Revisions[n-1].Failure != nil {
		answer.Log = status.Revisions[n-1].Failure.Log
		answer.Advice = fmt.Sprintf("Correct %s. deckhand restart %s tries the same version again.", status.File, status.Ref())
		if status.Good != 0 {
			answer.Advice += fmt.Sprintf(" deckhand rollout undo %s writes revision %d into the manifest.", status.Ref(), status.Good)
		}
	}
	for _, warning := range slices.Concat(status.Warnings, s.outdatedImages(ctx, pods...)) {
		answer.Evidence = append(answer.Evidence, "Warning: "+warning)
	}
	isItsManifest := func(file string) bool { return file == status.File }
	for _, problem := range messages(s.ManifestProblems(), isItsManifest) {
		answer.Healthy = false
		answer.Evidence = append(answer.Evidence, "It runs its last good manifest, because the file is bad: "+problem)
	}
	for _, warning := range messages(s.ManifestWarnings(), isItsManifest) {
		answer.Evidence = append(answer.Evidence, "Warning: "+warning)
	}
	return answer
}

// explainService explains the Service that is named service/NAME, and reports whether there is one.
func explainService(all Workloads, namespace, ref string) (explain.Explanation, bool) {
	word, name, _ := strings.Cut(ref, "/")
	kind, _ := workloads.KindNamed(word)
	for _, status := range all.Services {
		if kind != "Service" || status.Service.Name != name || namespace != "" && status.Service.Namespace != namespace {
			continue
		}
		title := status.Service.Namespace + "/service/" + name
		switch {
		case status.Problem != "":
			return explain.Explanation{Summary: title + " does not work: " + status.Problem}, true
		case len(status.Endpoints) == 0 && len(status.Service.Spec.Selector) > 0:
			return explain.Explanation{Summary: title + " has no ready pod", Advice: "deckhand check FOLDER tells whether its selector matches any."}, true
		default:
			return explain.Explanation{Summary: title + " is served", Healthy: true, Evidence: status.Endpoints}, true
		}
	}
	return explain.Explanation{}, false
}

// troubles returns the problems and the warnings of all workloads and Services.
func (all Workloads) troubles() (problems, warnings []string) {
	if all.Problem != "" {
		problems = append(problems, "changes to the workloads cannot be recorded: "+all.Problem)
	}
	for _, status := range all.Workloads {
		title := status.Namespace + "/" + status.Ref()
		if !healthy(status) && status.Kind != "Pod" { // A pod is explained by itself.
			problems = append(problems, title+" "+status.Message)
		}
		for _, warning := range status.Warnings {
			warnings = append(warnings, title+": "+warning)
		}
	}
	for _, status := range all.Services {
		if status.Problem != "" {
			problems = append(problems, status.Service.Namespace+"/service/"+status.Service.Name+": "+status.Problem)
		}
	}
	return problems, warnings
}

// warningsAbout returns the warnings of the workload that has a pod.
func (all Workloads) warningsAbout(pod *v1.Pod) []string {
	for _, status := range all.Workloads {
		if status.Namespace == pod.Namespace && slices.Contains(status.Pods, pod.Name) {
			return status.Warnings
		}
	}
	return nil
}
