package status

import (
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"deckhand/agent/internal/cluster/kube/kubetest"
	"deckhand/agent/internal/podstate"
)

// A server holds one pod, merges patches as the API server does, and has the
// feature of observedGeneration turned off.
type server struct {
	*Writer
	t       *testing.T
	mu      sync.Mutex
	pod     *v1.Pod
	version int
	calls   []string
	down    bool
}

func newServer(t *testing.T, pod *v1.Pod) *server {
	s := &server{t: t}
	s.Writer = New(kubetest.Over(t, s), func() *v1.Node { return &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node", UID: "node-uid"}} })
	if pod != nil {
		s.store(pod)
	}
	go s.Run(t.Context())
	return s
}

func (s *server) store(pod *v1.Pod) {
	s.version++
	pod.APIVersion, pod.Kind, pod.ResourceVersion, pod.Status.ObservedGeneration = "v1", "Pod", strconv.Itoa(s.version), 0
	s.pod = pod
	s.Observe(pod)
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.down {
		w.WriteHeader(http.StatusInternalServerError)
		return
	}
	s.calls = append(s.calls, r.Method)
	body, err := io.ReadAll(r.Body)
	pod := s.pod
	switch r.Method {
	case http.MethodDelete:
		s.ObserveGone(pod)
		s.pod = nil
	case http.MethodPatch:
		old, _ := json.Marshal(pod)
		body, err = strategicpatch.StrategicMergePatch(old, body, v1.Pod{})
		fallthrough
	default:
		pod = &v1.Pod{}
		if err != nil || json.Unmarshal(body, pod) != nil {
			s.t.Errorf("%s of %s: %v", r.Method, body, err)
		}
		if r.Method == http.MethodPatch && initTerminated(s.pod) && !initTerminated(pod) {
			refusal := apierrors.NewInvalid(schema.GroupKind{Kind: "Pod"}, pod.Name,
				field.ErrorList{field.Forbidden(field.NewPath("status", "initContainerStatuses").Index(0).Child("state"), "")}).ErrStatus
			refusal.APIVersion, refusal.Kind = "v1", "Status"
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(http.StatusUnprocessableEntity)
			_ = json.NewEncoder(w).Encode(refusal)
			return
		}
		if pod.UID == "" {
			pod.UID = types.UID(strconv.Itoa(s.version))
		}
		s.store(pod)
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusOK)
	_ = json.NewEncoder(w).Encode(pod)
}

func initTerminated(pod *v1.Pod) bool {
	status := podstate.ContainerStatus(&pod.Status, "init")
	return status != nil && status.State.Terminated != nil
}

// after lets time pass, and checks the calls that were made in it.
func (s *server) after(d time.Duration, want string) {
	s.t.Helper()
	time.Sleep(d)
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	if got := strings.Join(s.calls, " "); got != want {
		s.t.Errorf("calls: %q, want %q", got, want)
	}
	s.calls = nil
}

func podIn(phase v1.PodPhase, ready v1.ConditionStatus, reason, ip string) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "p", UID: "uid"}, Status: v1.PodStatus{
		ObservedGeneration: 1, Phase: phase, PodIP: ip, PodIPs: []v1.PodIP{{IP: ip}},
		Conditions: []v1.PodCondition{{Type: v1.PodReady, Status: ready, Reason: reason}},
	}}
}

func TestAQuickStartCostsOneWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer(t, podIn(v1.PodPending, "", "", "10.0.0.1"))
		s.Publish(podIn(v1.PodPending, v1.ConditionFalse, "NotYet", "10.0.0.2"), false, false)
		s.after(coalesceDelay/2, "")
		s.Publish(podIn(v1.PodRunning, v1.ConditionTrue, "", "10.0.0.2"), false, false)
		s.after(0, "PATCH")
		s.Publish(podIn(v1.PodRunning, v1.ConditionTrue, "", "10.0.0.2"), false, false)
		s.after(time.Hour, "") // Although the server dropped a field.
	})
}

func TestPatchChangesOnlyOwnedFields(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := podIn(v1.PodRunning, v1.ConditionFalse, "Stale", "10.0.0.1")
		old.Status.NominatedNodeName = "theirs"
		old.Status.Conditions = append(old.Status.Conditions, v1.PodCondition{Type: v1.DisruptionTarget}, v1.PodCondition{Type: v1.PodResizePending})
		s := newServer(t, old)
		s.Publish(podIn(v1.PodRunning, v1.ConditionTrue, "", "10.0.0.2"), false, false)
		s.after(0, "PATCH")
		got := &s.pod.Status
		if len(got.PodIPs) != 1 || got.PodIPs[0].IP != "10.0.0.2" || got.NominatedNodeName != "theirs" || len(got.Conditions) != 2 ||
			podstate.Condition(got, v1.PodReady).Reason != "" || podstate.Condition(got, v1.DisruptionTarget) == nil {
			t.Errorf("status: %+v", got)
		}

		// The node controller marks the pods of a node that it has lost.
		s.store(podIn(v1.PodRunning, v1.ConditionFalse, "", "10.0.0.2"))
		s.after(0, "PATCH")
	})
}

// The API server refuses a status whose hostIP is not the first of its hostIPs.
func TestAPodThatIsRejectedAfterItWaitedKeepsItsAddressesWhole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		waiting := podIn(v1.PodPending, v1.ConditionFalse, "ContainersNotReady", "10.0.0.1")
		waiting.Status.HostIP, waiting.Status.HostIPs = "10.0.0.1", []v1.HostIP{{IP: "10.0.0.1"}}
		s := newServer(t, waiting)
		s.Publish(&v1.Pod{ObjectMeta: waiting.ObjectMeta, Status: v1.PodStatus{Phase: v1.PodFailed, Reason: "OutOfcpu"}}, false, false)
		s.after(time.Hour, "PATCH")
		got := &s.pod.Status
		if got.Phase != v1.PodFailed || got.HostIP != got.HostIPs[0].IP || got.PodIP != got.PodIPs[0].IP {
			t.Errorf("status: %+v", got)
		}
	})
}

func TestAContainerThatMayNotLeaveTerminatedFreezesNothingElse(t *testing.T) {
	ended := v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}
	running := v1.ContainerState{Running: &v1.ContainerStateRunning{}}
	withInit := func(ready v1.ConditionStatus, state v1.ContainerState, annotation string) *v1.Pod {
		pod := podIn(v1.PodRunning, ready, "", "10.0.0.2")
		pod.Annotations = map[string]string{annotation: "hash"}
		pod.Status.InitContainerStatuses = []v1.ContainerStatus{{Name: "init", State: state}, {Name: "sidecar", State: state}}
		return pod
	}
	synctest.Test(t, func(t *testing.T) {
		s := newServer(t, withInit(v1.ConditionTrue, ended, "ordinary"))
		s.Publish(withInit(v1.ConditionFalse, running, "ordinary"), false, false)
		s.after(time.Hour, "PATCH PATCH")
		if !initTerminated(s.pod) || s.pod.Status.InitContainerStatuses[1].State.Running == nil ||
			podstate.Condition(&s.pod.Status, v1.PodReady).Status != v1.ConditionFalse {
			t.Errorf("status: %+v", s.pod.Status)
		}
	})
	synctest.Test(t, func(t *testing.T) {
		s := newServer(t, withInit(v1.ConditionFalse, ended, podstate.AnnotationMirror))
		s.Publish(withInit(v1.ConditionFalse, running, podstate.AnnotationConfigHash), true, false)
		s.after(time.Hour, "PATCH DELETE POST PATCH")
		if s.pod.Status.InitContainerStatuses[0].State.Running == nil {
			t.Errorf("the mirror's status: %+v", s.pod.Status)
		}
	})
}

func TestTheFinalStatusPrecedesTheDeletionThroughAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer(t, podIn(v1.PodRunning, v1.ConditionTrue, "", "10.0.0.2"))
		s.mu.Lock()
		s.down = true
		s.mu.Unlock()
		s.Publish(podIn(v1.PodFailed, v1.ConditionFalse, "PodFailed", "10.0.0.2"), false, true)
		s.after(time.Hour, "")
		s.mu.Lock()
		s.down = false
		s.mu.Unlock()
		s.after(10*time.Second, "PATCH DELETE")
		if len(s.entries) != 0 {
			t.Errorf("%d pods are still held", len(s.entries))
		}
	})
}

func TestMirrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		static := func(hash string) *v1.Pod {
			pod := podIn(v1.PodRunning, v1.ConditionTrue, "", "10.0.0.2")
			pod.Annotations = map[string]string{podstate.AnnotationConfigHash: hash}
			return pod
		}
		mirror := static("one")
		mirror.Annotations[podstate.AnnotationMirror] = "one"
		s := newServer(t, mirror)
		s.after(time.Hour, "") // The manifests have not been read yet.
		s.SetStatic(map[types.NamespacedName]bool{{Namespace: "ns", Name: "p"}: true})
		s.Publish(static("one"), true, false)
		s.after(time.Second, "PATCH")
		s.Publish(static("two"), true, false)
		s.after(0, "DELETE POST PATCH")
		if s.pod.OwnerReferences[0].UID != "node-uid" || s.MirrorUID(static("two")) != s.pod.UID {
			t.Errorf("mirror: %+v", s.pod.ObjectMeta)
		}
		s.SetStatic(map[types.NamespacedName]bool{})
		s.after(time.Hour, "DELETE")
	})
}

func TestRestoreFromBackupCostsOneWrite(t *testing.T) {
	for _, listed := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			s := newServer(t, nil)
			s.version = 1000
			s.store(podIn(v1.PodPending, v1.ConditionFalse, "", "10.0.0.2"))
			s.Publish(podIn(v1.PodRunning, v1.ConditionTrue, "", "10.0.0.2"), false, false)
			s.after(time.Minute, "PATCH")
			s.version = 10
			s.store(podIn(v1.PodPending, v1.ConditionFalse, "", "10.0.0.2"))
			if listed {
				s.ObserveListed(s.pod)
			} else {
				s.Publish(podIn(v1.PodFailed, v1.ConditionFalse, "", "10.0.0.2"), false, false)
			}
			s.after(time.Hour, "PATCH")
		})
	}
}

func TestWritesAreRateLimitedAgainstAnotherWriter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer(t, podIn(v1.PodRunning, v1.ConditionFalse, "", "10.0.0.2"))
		s.Publish(podIn(v1.PodRunning, v1.ConditionTrue, "", "10.0.0.2"), false, false)
		for range 1500 {
			time.Sleep(10 * time.Millisecond)
			s.mu.Lock()
			s.store(podIn(v1.PodRunning, v1.ConditionFalse, "", "10.0.0.2"))
			s.mu.Unlock()
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		if len(s.calls) < 15 || len(s.calls) > writeBurst+15 {
			t.Errorf("%d writes in 15 s", len(s.calls))
		}
	})
}

func TestMessagesAreCutToWhatTheServerCanStore(t *testing.T) {
	for _, containers := range []int{1, 500} {
		synctest.Test(t, func(t *testing.T) {
			s := newServer(t, podIn(v1.PodPending, v1.ConditionFalse, "", "10.0.0.2"))
			pod, huge := podIn(v1.PodPending, v1.ConditionFalse, "", "10.0.0.2"), strings.Repeat("x", 2<<20)
			for i := range containers {
				pod.Status.ContainerStatuses = append(pod.Status.ContainerStatuses,
					v1.ContainerStatus{Name: strconv.Itoa(i), State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Message: huge}}})
			}
			s.Publish(pod, false, false)
			s.after(time.Hour, "PATCH")
			length := len(s.pod.Status.ContainerStatuses[0].State.Waiting.Message)
			if length < 500 || length > maxMessageBytes || length*containers > maxTotalMessageBytes || pod.Status.ContainerStatuses[0].State.Waiting.Message != huge {
				t.Errorf("each of %d messages has %d bytes, or the caller's pod was changed", containers, length)
			}
		})
	}
}
