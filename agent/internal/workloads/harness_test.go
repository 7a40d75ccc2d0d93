package workloads

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/pod/manifest"
	"deckhand/agent/internal/pod/podset"
	"deckhand/agent/internal/pod/source"
	"deckhand/agent/internal/podstate"
)

// A machine is a pod set that outlasts the agent. A pod's image says what it does: "broken"
// never gets ready, "absent" cannot be pulled, "succeeds" and "fails" end after 3 s, and any
// other is ready after 2 s. A pod takes 1 s to stop.
type machine struct {
	t   *testing.T
	dir string

	mu      sync.Mutex
	pods    map[types.UID]*fakePod
	events  []string
	began   time.Time
	manager *Manager
	stop    func()
	// callsToLive, if positive, is the number of calls after which the agent is killed.
	callsToLive int
	cancel      context.CancelFunc
	text        string
	// stopTime, if set, is how long a pod takes to stop.
	stopTime time.Duration
	// onChange is called with mu held after each change to a pod.
	onChange func()
}

type fakePod struct {
	source.Pod
	readyAt             time.Time
	phase               v1.PodPhase
	stopping, withdrawn bool
	orphan, forgotten   bool
	termination         *podstate.Termination
	boot                int
	restarts            int32
}

func (p *fakePod) image() string { return p.Spec.Containers[0].Image }

func (p *fakePod) serving() bool { return !p.readyAt.IsZero() && !p.stopping && !p.withdrawn }

func inFakeTime(t *testing.T, test func(m *machine)) {
	synctest.Test(t, func(t *testing.T) {
		m := &machine{t: t, dir: t.TempDir(), pods: map[types.UID]*fakePod{}, began: time.Now(), onChange: func() {}}
		m.start()
		defer func() {
			m.stop()
			time.Sleep(time.Minute)
		}()
		test(m)
	})
}

func (m *machine) start() {
	manager := New(Options{
		Dir: filepath.Join(m.dir, "workloads"), ClaimsDir: filepath.Join(m.dir, "claims"), PodLogsDir: filepath.Join(m.dir, "logs"),
		Node: "node", Sources: []podstate.Source{podstate.FromFile}, Pods: m,
		PullImage: func(_ context.Context, _ *v1.Pod, image string, _ v1.PullPolicy) error {
			if image == "absent" {
				return errors.New("not found")
			}
			return nil
		},
		Withdraw: func(_ context.Context, uid types.UID) error {
			m.change(func() {
				if pod := m.pods[uid]; pod != nil {
					pod.withdrawn = true
				}
			})
			return nil
		},
	})
	ctx, cancel := context.WithCancel(klog.NewContext(m.t.Context(), logr.Discard()))
	done := make(chan struct{})
	m.mu.Lock()
	m.manager, m.cancel = manager, cancel
	m.mu.Unlock()
	m.stop = func() {
		cancel()
		<-done
	}
	go func() {
		defer close(done)
		if err := manager.Run(ctx); err != nil {
			m.t.Error(err)
		}
	}()
	if m.text != "" {
		m.apply(m.text)
	}
}

func (m *machine) restartAgent() {
	m.stop()
	m.start()
}

// reboot starts every pod that had not ended afresh, and forgets those that were stopping.
func (m *machine) reboot() {
	m.stop()
	m.mu.Lock()
	for uid, pod := range m.pods {
		if pod.stopping {
			delete(m.pods, uid)
		} else if !podstate.Terminal(pod.phase) {
			pod.readyAt, pod.withdrawn = time.Time{}, false
			m.runLocked(pod)
		}
	}
	m.mu.Unlock()
	m.start()
}

func reportOf(t *testing.T, text string) source.Report {
	t.Helper()
	parsed, err := manifest.Parse("app.yaml", []byte(text), manifest.Standalone)
	if err != nil {
		t.Fatal(err)
	}
	report := source.Report{
		Source: podstate.FromFile, Workloads: parsed.Workloads, Services: parsed.Services, Claims: parsed.Claims, Secrets: parsed.Secrets, ConfigMaps: parsed.ConfigMaps,
	}
	for _, workload := range parsed.Workloads {
		workload.File = "app.yaml"
	}
	for _, given := range parsed.Pods {
		pod, hash, err := manifest.Bind(given, "node", podstate.FromFile)
		if err != nil {
			t.Fatal(err)
		}
		report.Pods = append(report.Pods, source.Pod{Pod: pod, Origin: podstate.Origin{Source: podstate.FromFile, File: "app.yaml", Hash: hash}})
	}
	return report
}

func (m *machine) apply(documents ...string) {
	m.t.Helper()
	m.text = strings.Join(documents, "\n---\n")
	m.manager.Update(reportOf(m.t, m.text))
	synctest.Wait()
}

func (m *machine) wait(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (m *machine) change(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	m.onChange()
	m.manager.PodsChanged()
}

func (m *machine) noteLocked(what string, pod *fakePod) {
	name := pod.image()
	if pod.Spec.Hostname != "" {
		name = pod.Spec.Hostname + ":" + name
	}
	m.events = append(m.events, fmt.Sprintf("%ds %s %s", int(time.Since(m.began).Seconds()), what, name))
}

// expect checks the starts and stops since its last call, in seconds from then.
func (m *machine) expect(want ...string) {
	m.t.Helper()
	if got := m.takeEvents(); !slices.Equal(got, want) {
		m.t.Errorf("got  %q\nwant %q", got, want)
	}
}

func (m *machine) takeEvents() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	events := m.events
	m.events, m.began = nil, time.Now()
	return events
}

func (m *machine) runLocked(pod *fakePod) {
	pod.boot++
	boot := pod.boot
	after := func(d time.Duration, change func()) {
		time.AfterFunc(d, func() {
			m.change(func() {
				if pod.boot == boot && !pod.stopping {
					change()
				}
			})
		})
	}
	switch pod.image() {
	case "broken", "absent":
	case "succeeds":
		after(3*time.Second, func() { pod.phase = v1.PodSucceeded })
	case "fails":
		after(3*time.Second, func() { pod.phase = v1.PodFailed })
	default:
		after(2*time.Second, func() { pod.readyAt = time.Now() })
	}
}

// call ends the calling goroutine if the agent is due to be killed.
func (m *machine) call() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.callsToLive--
	if m.callsToLive == 0 {
		m.cancel()
		runtime.Goexit()
	}
}

func (m *machine) ReplaceStatic(report source.Report) {
	m.call()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, uid := range slices.Sorted(maps.Keys(m.pods)) {
		pod := m.pods[uid]
		if slices.Contains(report.Unknown, pod.Origin.File) {
			continue
		}
		if pod.Origin.Source == report.Source && !pod.stopping && !slices.ContainsFunc(report.Pods, func(p source.Pod) bool { return p.UID == uid }) {
			pod.stopping = true
			if !podstate.Terminal(pod.phase) {
				m.noteLocked("stop", pod)
			}
			time.AfterFunc(cmp.Or(m.stopTime, time.Second), func() { m.change(func() { delete(m.pods, uid) }) })
		}
	}
	for _, given := range report.Pods {
		if pod := m.pods[given.UID]; pod != nil {
			pod.Pod = given
			continue
		}
		pod := &fakePod{Pod: given, phase: v1.PodRunning}
		m.pods[given.UID] = pod
		m.noteLocked("start", pod)
		m.runLocked(pod)
	}
	m.onChange()
}

func (m *machine) AllSnapshots() (all []*podstate.Snapshot) {
	m.call()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, pod := range m.pods {
		copied := *pod.Pod.Pod
		copied.Status.Phase = pod.phase
		if pod.restarts > 0 {
			copied.Status.ContainerStatuses = []v1.ContainerStatus{{Name: "c", RestartCount: pod.restarts}}
		}
		if !pod.readyAt.IsZero() {
			copied.Status.Conditions = []v1.PodCondition{{Type: v1.PodReady, Status: v1.ConditionTrue, LastTransitionTime: metav1.NewTime(pod.readyAt)}}
		}
		snapshot := &podstate.Snapshot{Pod: &copied, Stage: podstate.Active, Checkpoint: podstate.Checkpoint{Origin: pod.Origin, Termination: pod.termination}}
		if pod.orphan {
			snapshot.Orphan, copied.Spec.Volumes = true, nil
		}
		if !pod.forgotten {
			snapshot.Observed.Instances = []podstate.Instance{{Name: "c"}}
		}
		if podstate.Terminal(pod.phase) {
			snapshot.Stage = podstate.Stopped
		} else if pod.stopping {
			snapshot.Stage = podstate.Stopping
		}
		all = append(all, snapshot)
	}
	return all
}

func (m *machine) Leftovers(_ context.Context, from podstate.Source) (all []podset.Leftover, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for uid, pod := range m.pods {
		if pod.Origin.Source == from {
			name := types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
			all = append(all, podset.Leftover{UID: uid, Name: name, File: pod.Origin.File, Deleted: pod.stopping})
		}
	}
	return all, nil
}

func (m *machine) Sync(context.Context) error { return nil }
func (m *machine) Unclaimed() []string        { return nil }
func (m *machine) Recreate(types.UID)         {}

func (m *machine) status() Status {
	m.t.Helper()
	overview, err := m.manager.Overview(m.t.Context())
	if err != nil || len(overview.Workloads) != 1 {
		m.t.Fatalf("overview: %+v, %v", overview, err)
	}
	return overview.Workloads[0]
}

func (m *machine) expectPhase(phase Phase, inMessage string) {
	m.t.Helper()
	if status := m.status(); status.Phase != phase || !strings.Contains(status.Message, inMessage) {
		m.t.Errorf("it is %s and %q, want %s and %q", status.Phase, status.Message, phase, inMessage)
	}
}

func (m *machine) do(verb Verb, kind, name string) {
	m.t.Helper()
	if _, err := m.manager.Do(m.t.Context(), Command{verb, kind, "default", name}); err != nil {
		m.t.Fatal(err)
	}
}

const (
	service = `{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {selector: {app: web}, ports: [{port: 80}]}}`
	claim   = `{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}`
	secret  = `{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {password: x}}`
)

// replicated returns a workload named web. spec and container are further fields, each with a comma after it.
func replicated(kind, image, spec, container string) string {
	volumes := ""
	if strings.Contains(container, "volumeMounts") && kind != "StatefulSet" {
		volumes = "volumes: [{name: data, persistentVolumeClaim: {claimName: data}}],"
	}
	return fmt.Sprintf(`{apiVersion: apps/v1, kind: %s, metadata: {name: web}, spec: {%s selector: {matchLabels: {app: web}},
  template: {metadata: {labels: {app: web}}, spec: {%s containers: [{%s name: c, image: %s, readinessProbe: {tcpSocket: {port: 80}}}]}}}}`, kind, spec, volumes, container, image)
}

func jobSpec(image, spec string) string {
	return fmt.Sprintf(`{%s template: {spec: {restartPolicy: Never, containers: [{name: c, image: %s}]}}}`, spec, image)
}

func job(image, spec string) string {
	return `{apiVersion: batch/v1, kind: Job, metadata: {name: once}, spec: ` + jobSpec(image, spec) + `}`
}

func cronJob(image, spec string) string {
	return `{apiVersion: batch/v1, kind: CronJob, metadata: {name: nightly}, spec: {` + spec + ` jobTemplate: {spec: ` + jobSpec(image, "") + `}}}`
}
