package workloads

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/podstate"
)

func TestTheLogOfADeletedPodIsWholeBeforeAndAfterThePodGoes(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(replicated("Deployment", "one", "", ""))
		m.wait(5 * time.Second)
		pod := m.AllSnapshots()[0].Pod
		dir := filepath.Join(podstate.LogDir(m.manager.PodLogsDir, pod), "c")
		m.do(Stop, "Deployment", "web")
		m.wait(500 * time.Millisecond)
		line := []byte("2000-01-01T00:00:05Z stdout F last words\n")
		if err := errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, "0.log"), line, 0o600)); err != nil {
			m.t.Fatal(err)
		}
		expectLog := func(pods []PastPod) {
			m.t.Helper()
			if len(pods) != 1 || pods[0].Name != pod.Name {
				m.t.Fatalf("got %+v, want only %s", pods, pod.Name)
			}
			if text, err := m.manager.PastLog(m.t.Context(), pods[0].UID, pods[0].Container); text != "last words\n" || err != nil {
				m.t.Errorf("its log is %q, %v", text, err)
			}
		}
		expectLog(m.status().Deleted)
		// A later copy that fails leaves the earlier one.
		if err := os.Mkdir(filepath.Join(dir, "1.log"), 0o700); err != nil {
			m.t.Fatal(err)
		}
		expectLog(m.status().Deleted)
		m.wait(time.Second)
		expectLog(m.status().Past)
	})
}

func TestAnEvictedPodDoesNotAnswerForItsSuccessorOfTheSameName(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(replicated("StatefulSet", "one", "", ""))
		m.wait(time.Minute)
		m.change(func() {
			for _, pod := range m.pods {
				pod.phase = v1.PodFailed
			}
		})
		m.wait(500 * time.Millisecond)
		if status := m.status(); len(status.Pods) != 2 || len(status.Deleted) > 0 {
			m.t.Errorf("its pods are %v, and the deleted ones %v; want two and none", status.Pods, status.Deleted)
		}
	})
}

func TestAJobsFailureComesWithThePodThatFailed(t *testing.T) {
	began := time.Now()
	pod := func(name, job, outcome string) PastPod {
		return PastPod{Name: name, Job: job, Outcome: outcome, Ended: began.Add(time.Second)}
	}
	earlierRun := PastPod{Name: "earlier", Job: "j", Outcome: "Failed", Ended: began}
	for want, status := range map[string]Status{
		"failed":  {Past: []PastPod{pod("failed", "j", "Failed"), pod("sibling", "j", "Deleted"), pod("another job's", "k", "Failed")}},
		"newest":  {Past: []PastPod{pod("oldest", "j", "Failed")}, Deleted: []PastPod{pod("older", "j", "Failed"), pod("newest", "j", "Failed")}},
		"stopped": {Past: []PastPod{earlierRun, pod("stopped", "j", "Deleted"), pod("done", "j", "Succeeded")}},
	} {
		if got := status.failedPod(Job{Name: "j", Created: began}); got == nil || got.Name != want {
			t.Errorf("got %+v, want %s", got, want)
		}
	}
}
