package cli

import (
	"encoding/json"
	"net/http"
	"testing"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/serve/admin"
	"deckhand/agent/internal/workloads"
)

func TestLogsOfAPodThatGoesWhileTheyAreAskedFor(t *testing.T) {
	older := workloads.PastPod{Name: "backup-1", UID: "older", Container: "c"}
	newer := workloads.PastPod{Name: "backup-2", UID: "newer", Container: "c"}
	for name, tc := range map[string]struct {
		flag string
		then workloads.Status
		want string
	}{
		"its containers have gone":       {"--follow", workloads.Status{Pods: []string{newer.Name}, Deleted: []workloads.PastPod{newer}, Past: []workloads.PastPod{older}}, "newer/c"},
		"it has gone":                    {"--follow", workloads.Status{Past: []workloads.PastPod{older, newer}}, "newer/c"},
		"another pod took its name":      {"--follow", workloads.Status{Pods: []string{newer.Name}, Past: []workloads.PastPod{newer}}, "no such pod"},
		"its previous instance has gone": {"--previous", workloads.Status{Pods: []string{newer.Name}, Deleted: []workloads.PastPod{newer}}, "newer/c"},
	} {
		t.Run(name, func(t *testing.T) {
			statuses := make(chan workloads.Status, 2)
			first := workloads.Status{Pods: []string{newer.Name}}
			if tc.flag != "--previous" { // That would rightly choose the older pod.
				first.Past = []workloads.PastPod{older}
			}
			statuses <- first
			statuses <- tc.then
			fakeAgent(t, func(w http.ResponseWriter, r *http.Request) {
				switch r.URL.Path {
				case "/admin/workloads":
					status := <-statuses
					status.Kind, status.Namespace, status.Name = "CronJob", "default", "backup"
					_ = json.NewEncoder(w).Encode(admin.Workloads{Overview: workloads.Overview{Workloads: []workloads.Status{status}}})
				case "/admin/pastlog":
					_ = json.NewEncoder(w).Encode(r.FormValue("uid") + "/" + r.FormValue("container"))
				default:
					http.Error(w, "no such pod", http.StatusUnprocessableEntity)
				}
			})
			if got, _ := run(t.Context(), "logs", tc.flag, "cronjob/backup"); got != tc.want {
				t.Errorf("got %q, want %q", got, tc.want)
			}
		})
	}
}

func TestARunningInitContainerOfADeletedPodIsNotItsOwnPreviousInstance(t *testing.T) {
	past := workloads.PastPod{Name: "backup-1", UID: "uid", Container: "c"}
	fakeAgent(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/admin/workloads":
			status := workloads.Status{Kind: "Job", Namespace: "default", Name: "backup", Pods: []string{past.Name}, Deleted: []workloads.PastPod{past}}
			_ = json.NewEncoder(w).Encode(admin.Workloads{Overview: workloads.Overview{Workloads: []workloads.Status{status}}})
		case "/admin/pod":
			running := v1.ContainerStatus{Name: "init", State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}
			_ = json.NewEncoder(w).Encode(v1.Pod{
				Spec: v1.PodSpec{Containers: []v1.Container{{Name: "c"}}}, Status: v1.PodStatus{InitContainerStatuses: []v1.ContainerStatus{running}},
			})
		case "/admin/pastlog":
			_ = json.NewEncoder(w).Encode("the running instance's log")
		default:
			http.Error(w, "no previous instance", http.StatusUnprocessableEntity)
		}
	})
	if got, _ := run(t.Context(), "logs", "--previous", "--container=init", past.Name); got != "no previous instance" {
		t.Errorf("got %q", got)
	}
}
