package offline

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const wait = 15 * time.Second

var errUnreachable = errors.New("the API server is away")

// world is the API server and the pod set of one life of the agent.
type world struct {
	*Cache
	stop func()

	mu          sync.Mutex
	away        bool
	password    string
	restored    []*v1.Pod
	reconnected []types.UID
}

type fakes struct{ *world }

func (w fakes) ReplaceAPI([]*v1.Pod) {}
func (w fakes) UpdateAPI(*v1.Pod)    {}
func (w fakes) DeleteAPI(*v1.Pod)    {}
func (w fakes) RestoreAPI(pods []*v1.Pod) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.restored = pods
}

func answer[T any](w *world, value T) (none T, _ error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.away {
		return none, errUnreachable
	}
	return value, nil
}

func (w fakes) Secret(context.Context, types.UID, string, string) (*v1.Secret, error) {
	w.mu.Lock()
	data := map[string][]byte{"password": []byte(w.password)}
	w.mu.Unlock()
	return answer(w.world, &v1.Secret{Data: data})
}

func (w fakes) ConfigMap(_ context.Context, _ types.UID, _, name string) (*v1.ConfigMap, error) {
	if name == "absent" && !w.away {
		return nil, apierrors.NewNotFound(v1.Resource("configmaps"), name)
	}
	return answer(w.world, &v1.ConfigMap{Data: map[string]string{"colour": "red"}})
}

func (w fakes) Token(context.Context, *v1.Pod, string, int64) (authenticationv1.TokenRequestStatus, time.Time, error) {
	status, err := answer(w.world, authenticationv1.TokenRequestStatus{Token: "ticket", ExpirationTimestamp: metav1.Now()})
	return status, time.Now(), err
}

func (w fakes) LinkedTo(context.Context, *v1.Pod, bool) ([]*v1.Service, error) {
	return answer(w.world, []*v1.Service{{Spec: v1.ServiceSpec{ClusterIP: "10.96.0.1"}}})
}

func keyed(t *testing.T, dir, secret string) Store {
	t.Helper()
	path := filepath.Join(t.TempDir(), "key")
	if err := os.WriteFile(path, []byte(secret), 0o600); err != nil {
		t.Fatal(err)
	}
	key, err := LoadKey(path)
	if err != nil {
		t.Fatal(err)
	}
	return Store{Dir: dir, BootID: "boot", Key: key}
}

const testKey = "a key for tests, and for nothing else"

func boot(t *testing.T, store Store, away bool) *world {
	w := &world{away: away, password: "hunter2"}
	w.Cache = New(Options{
		Store: store, Wait: wait, Objects: fakes{w}, Services: fakes{w},
		Reconnected: func(uid types.UID) { w.reconnected = append(w.reconnected, uid) },
		Volumes: Volumes{
			Claim: func(_ context.Context, _, name string) (*v1.PersistentVolumeClaim, error) {
				return answer(w, &v1.PersistentVolumeClaim{Spec: v1.PersistentVolumeClaimSpec{VolumeName: name}})
			},
			Volume: func(_ context.Context, name string) (*v1.PersistentVolume, error) {
				volume := &v1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}}
				if name == "local" {
					volume.Spec.Local, volume.Spec.NodeAffinity = &v1.LocalVolumeSource{Path: "/disk"}, &v1.VolumeNodeAffinity{}
				}
				return answer(w, volume)
			},
		},
	})
	w.Pods = fakes{w}
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { w.Run(ctx) })
	w.stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(w.stop)
	return w
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func running(uid types.UID) *v1.Pod {
	claim := func(name string) v1.Volume {
		return v1.Volume{VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: name}}}
	}
	configMap := func(name string) v1.EnvFromSource {
		return v1.EnvFromSource{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: name}}}
	}
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{UID: uid, Namespace: "shop", Name: string(uid)},
		Spec: v1.PodSpec{
			Containers: []v1.Container{{ImagePullPolicy: v1.PullAlways, EnvFrom: []v1.EnvFromSource{configMap("settings"), configMap("absent")}}},
			Volumes:    []v1.Volume{{VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "login"}}}, claim("local"), claim("shared")},
		},
		Status: v1.PodStatus{Phase: v1.PodRunning, ContainerStatuses: []v1.ContainerStatus{{ContainerID: "id"}}},
	}
}

// fill stores the pod "till".
func fill(t *testing.T, store Store) *world {
	t.Helper()
	w := boot(t, store, false)
	w.ReplaceAPI([]*v1.Pod{running("till")})
	if _, _, err := w.Token(t.Context(), running("till"), "", 3600); err != nil {
		t.Fatal(err)
	}
	pass(2 * minWriteInterval)
	return w
}

// checkRestore boots with the API server away, on a store that fill made.
func checkRestore(t *testing.T, store Store) *world {
	t.Helper()
	w, ctx := boot(t, store, true), t.Context()
	pass(wait - time.Millisecond)
	if w.Restored() != 0 {
		t.Fatal("the API server was not given its time")
	}
	pass(time.Millisecond)
	if len(w.restored) != 1 || w.restored[0].Spec.Containers[0].ImagePullPolicy != v1.PullIfNotPresent {
		t.Fatalf("restored %v, want one pod that needs no registry", w.restored)
	}
	pod := w.restored[0]
	if got, err := w.Secret(ctx, "till", "shop", "login"); err != nil || string(got.Data["password"]) != "hunter2" {
		t.Errorf("Secret: %v, %v", got, err)
	}
	if got, err := w.ConfigMap(ctx, "till", "shop", "settings"); err != nil || got.Data["colour"] != "red" {
		t.Errorf("ConfigMap: %v, %v", got, err)
	}
	if _, err := w.ConfigMap(ctx, "till", "shop", "absent"); !apierrors.IsNotFound(err) {
		t.Errorf("an absent ConfigMap: %v", err)
	}
	if _, err := w.Secret(ctx, "till", "other", "login"); !errors.Is(err, errUnreachable) {
		t.Errorf("another namespace's Secret: %v", err)
	}
	if got, _, err := w.Token(ctx, pod, "", 3600); err != nil || got.Token != "ticket" {
		t.Errorf("an expired token: %v, %v", got, err)
	}
	if got, err := w.LinkedTo(ctx, pod, false); err != nil || len(got) != 1 || got[0].Spec.ClusterIP != "10.96.0.1" {
		t.Errorf("Services: %v, %v", got, err)
	}
	if got, err := w.Claim(ctx, "shop", "local"); err != nil || got.Spec.VolumeName != "local" {
		t.Errorf("a local claim: %v, %v", got, err)
	}
	if got, err := w.Volume(ctx, "local"); err != nil || got.Spec.Local.Path != "/disk" || got.Spec.NodeAffinity != nil {
		t.Errorf("a local volume: %v, %v", got, err)
	}
	if _, err := w.Claim(ctx, "shop", "shared"); !errors.Is(err, errUnreachable) {
		t.Errorf("a claim on shared storage: %v", err)
	}
	return w
}

func TestPodsComeBackUntilTheAPIServerDoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := keyed(t, t.TempDir(), testKey)
		fill(t, store).stop()
		text, _ := os.ReadFile(store.file("till").Path)
		if info, err := os.Stat(store.file("till").Path); err != nil || info.Mode() != 0o600 || strings.Contains(string(text), "shop") {
			t.Errorf("the record is open to others: %v, %v, %s", info, err, text)
		}
		w := checkRestore(t, store)
		w.ReplaceAPI(nil)
		pass(minWriteInterval)
		if _, err := w.Secret(t.Context(), "till", "shop", "login"); !errors.Is(err, errUnreachable) || !slices.Equal(w.reconnected, []types.UID{"till"}) {
			t.Errorf("after the first list: Secret gives %v, and %v were told", err, w.reconnected)
		}
		if left, _ := store.list(); len(left) > 0 {
			t.Errorf("a pod deleted meanwhile is still stored: %v", left)
		}
	})
}

func TestAStoreOfVersion1Opens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		if err := os.CopyFS(dir, os.DirFS("testdata/v1")); err != nil {
			t.Fatal(err)
		}
		checkRestore(t, keyed(t, dir, testKey+"\r\n"))
	})
}

func TestNothingIsRestoredOnceTheAPIServerHasAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := keyed(t, t.TempDir(), testKey)
		fill(t, store).stop()
		w := boot(t, store, false)
		w.ReplaceAPI([]*v1.Pod{running("till")})
		pass(time.Hour)
		if w.Restored() != 0 || w.restored != nil {
			t.Errorf("restored %v", w.restored)
		}
		w.stop()
		checkRestore(t, store) // The token is still stored, although that agent never asked for it.
	})
}

func TestOnlyCurrentPodsAreStored(t *testing.T) {
	for name, change := range map[string]func(*v1.Pod){
		"opted out":        func(p *v1.Pod) { p.Annotations = map[string]string{AnnotationOfflineBoot: "false"} },
		"mistyped opt-out": func(p *v1.Pod) { p.Annotations = map[string]string{AnnotationOfflineBoot: "no"} },
		"terminating":      func(p *v1.Pod) { p.DeletionTimestamp = new(metav1.Now()) },
		"finished":         func(p *v1.Pod) { p.Status.Phase = v1.PodSucceeded },
		"never started":    func(p *v1.Pod) { p.Status.ContainerStatuses[0].ContainerID = "" },
		"gone":             nil,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				store, pod := keyed(t, t.TempDir(), testKey), running("till")
				w := fill(t, store)
				w.UpdateAPI(running("other"))
				if change == nil {
					w.DeleteAPI(pod)
				} else {
					change(pod)
					w.UpdateAPI(pod)
				}
				pass(2 * minWriteInterval)
				if left, _ := store.list(); !slices.Equal(left, []types.UID{"other"}) {
					t.Errorf("stored: %v", left)
				}
			})
		})
	}
}

func TestFailedWriteKeepsTheOldBundleAndIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := keyed(t, t.TempDir(), testKey)
		w := fill(t, store)
		for _, step := range []struct {
			away bool
			want string
		}{{true, "hunter2"}, {false, "rotated"}} {
			w.mu.Lock()
			w.away, w.password = step.away, "rotated"
			w.mu.Unlock()
			if step.away {
				w.ObjectsChanged("till")
			}
			pass(retryInterval + minWriteInterval)
			if b, err := store.load("till"); err != nil || string(b.Secrets["login"].Data["password"]) != step.want {
				t.Errorf("away %v: stored %v, %v, want %q", step.away, b, err, step.want)
			}
		}
	})
}

func TestUnreadableBundleOnlyMakesItsPodWait(t *testing.T) {
	for name, spoil := range map[string]func(*testing.T, Store) error{
		"garbage": func(_ *testing.T, s Store) error { return os.WriteFile(s.file("bad").Path, []byte("{"), 0o600) },
		"newer": func(_ *testing.T, s Store) error {
			return os.WriteFile(s.file("bad").Path, []byte(`{"version":9}`), 0o600)
		},
		"another pod's": func(_ *testing.T, s Store) error { return os.Link(s.file("till").Path, s.file("bad").Path) },
		"another key": func(t *testing.T, s Store) error {
			return keyed(t, s.Dir, testKey+"!").save("bad", nil, &bundle{Pod: running("bad")})
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				store := keyed(t, t.TempDir(), testKey)
				fill(t, store).stop()
				if err := spoil(t, store); err != nil {
					t.Fatal(err)
				}
				checkRestore(t, store)
			})
		})
	}
}

func TestKeys(t *testing.T) {
	dir := t.TempDir()
	for name, file := range map[string]struct {
		text string
		mode os.FileMode
	}{credential: {testKey, 0o400}, "short": {"1234", 0o600}, "long": {strings.Repeat("k", 5000), 0o600}, "open": {testKey, 0o644}} {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.WriteFile(path, []byte(file.text), 0o600), os.Chmod(path, file.mode)); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("CREDENTIALS_DIRECTORY", "")
	for path, want := range map[string]string{
		"": "needs a key", dir + "/short": "from 32 to 4096", dir + "/long": "from 32 to 4096", dir + "/open": "open to every user", dir + "/none": "no such file",
	} {
		if _, err := LoadKey(path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("LoadKey(%q) = %v, want %q", path, err, want)
		}
	}
	t.Setenv("CREDENTIALS_DIRECTORY", dir)
	if _, err := LoadKey(""); err != nil {
		t.Errorf("a systemd credential: %v", err)
	}
}
