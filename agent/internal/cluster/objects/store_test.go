package objects

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"deckhand/agent/internal/cluster/kube"
)

// server hands the test the handler of the latest watch.
type server struct {
	source[v1.Secret]
	kube.Handler[v1.Secret]
	mu      sync.Mutex
	open    int
	changed []types.UID
}

func (s *server) Watch(ctx context.Context, _ string, handler kube.Handler[v1.Secret]) {
	s.mu.Lock()
	s.Handler, s.open = handler, s.open+1
	s.mu.Unlock()
	<-ctx.Done()
	s.mu.Lock()
	s.open--
	s.mu.Unlock()
}

func (s *server) watches() int {
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.open
}

func serve(t *testing.T) (*Store, *server) {
	store, api := New(nil, nil), &server{}
	store.secrets.api = func(string) source[v1.Secret] { return api }
	store.OnChange(func(uid types.UID) { api.changed = append(api.changed, uid) })
	go store.Run(t.Context())
	return store, api
}

func podUsingSecret(uid types.UID) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Spec: v1.PodSpec{ImagePullSecrets: []v1.LocalObjectReference{{Name: "s"}}}}
}

func secret(value string) *v1.Secret {
	return &v1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "s"}, Data: map[string][]byte{"k": []byte(value)}}
}

func TestOneWatchServesAllPods(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := serve(t)
		store.RegisterPod(podUsingSecret("a"))
		store.RegisterPod(podUsingSecret("b"))
		if n := api.watches(); n != 1 {
			t.Fatalf("%d watches, want 1", n)
		}
		api.Replace([]*v1.Secret{secret("old")})
		api.Replace([]*v1.Secret{secret("old")})
		api.Update(secret("new"))
		slices.Sort(api.changed)
		if !slices.Equal(api.changed, []types.UID{"a", "b"}) {
			t.Errorf("told %v, want each pod once", api.changed)
		}
		if got, err := store.Secret(t.Context(), "a", "", "s"); err != nil || string(got.Data["k"]) != "new" {
			t.Errorf("got %v, %v", got, err)
		}
		api.Delete(nil)
		if _, err := store.Secret(t.Context(), "a", "", "s"); !apierrors.IsNotFound(err) {
			t.Errorf("after deletion: %v", err)
		}
		store.UnregisterPod("a")
		if api.watches() != 1 {
			t.Error("the watch ended before its last pod")
		}
		store.UnregisterPod("b")
		if api.watches() != 0 {
			t.Error("the watch outlived its last pod")
		}
	})
}

func TestListErrorIsNotReportedAsNotFound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := serve(t)
		store.RegisterPod(podUsingSecret("a"))
		api.watches()
		api.Error(notFound("namespace", "n"))
		if _, err := store.Secret(t.Context(), "a", "", "s"); err == nil || apierrors.IsNotFound(err) {
			t.Errorf("got %v, want an error other than NotFound", err)
		}
		api.Replace(nil)
		if len(api.changed) != 1 {
			t.Error("the reader that gave up was not told of the answer")
		}
	})
}

// queuedConfigMaps answers one list a second, as under a rate limit.
type queuedConfigMaps struct {
	source[v1.ConfigMap]
	turn <-chan time.Time
}

func (q queuedConfigMaps) Watch(ctx context.Context, _ string, handler kube.Handler[v1.ConfigMap]) {
	select {
	case <-q.turn:
		handler.Replace(nil)
	case <-ctx.Done():
	}
}

// queueLists makes n first lists arrive, over as many seconds.
func queueLists(store *Store, n int) {
	others := queuedConfigMaps{turn: time.Tick(time.Second)}
	store.configMaps.api = func(string) source[v1.ConfigMap] { return others }
	for i := range n {
		store.configMaps.setPodKeys(types.UID(fmt.Sprint(i)), sets.New(key{Name: fmt.Sprint(i)}))
	}
}

func TestAReaderWaitsForAsLongAsOtherListsArrive(t *testing.T) {
	refusal := apierrors.NewForbidden(v1.Resource("secrets"), "s", nil)
	for name, tc := range map[string]struct {
		after10s func(*server)
		waits    time.Duration
		fails    bool
	}{
		"its own arrives": {func(api *server) { api.Replace([]*v1.Secret{secret("late")}) }, 10 * time.Second, false},
		"its own fails":   {func(api *server) { api.Error(context.DeadlineExceeded) }, 12 * time.Second, true},
		"refused once":    {func(api *server) { api.Error(refusal) }, 24 * time.Second, true},
		"refused twice":   {func(api *server) { api.Error(refusal); api.Error(refusal) }, 12 * time.Second, true},
		"the others end":  {func(*server) {}, 24 * time.Second, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			store, api := serve(t)
			queueLists(store, 20)
			store.RegisterPod(podUsingSecret("a"))
			api.watches()
			began := time.Now()
			time.AfterFunc(10*time.Second, func() { tc.after10s(api) })
			if _, err := store.Secret(t.Context(), "a", "", "s"); time.Since(began) != tc.waits || (err != nil) != tc.fails {
				t.Errorf("%s: got %v after %v, want a wait of %v", name, err, time.Since(began), tc.waits)
			}
		})
	}
}

func TestAnImmutableObjectIsReadOnceForEachPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := serve(t)
		for _, uid := range []types.UID{"a", "b"} {
			store.RegisterPod(podUsingSecret(uid))
			api.watches()
			fixed := secret(string(uid))
			fixed.Immutable = new(true)
			api.Replace([]*v1.Secret{fixed})
			if api.watches() != 0 {
				t.Error("an immutable object is still watched")
			}
			if got, _ := store.Secret(t.Context(), uid, "", "s"); got != fixed {
				t.Errorf("pod %s got %v", uid, got)
			}
		}
	})
}

func TestOnlyANewPodWaitsForAnImmutableObjectToBeReadAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := serve(t)
		old, replacement := secret("old"), secret("new")
		old.Immutable = new(true)
		store.RegisterPod(podUsingSecret("a"))
		api.watches()
		api.Replace([]*v1.Secret{old})

		queueLists(store, 100)
		store.RegisterPod(podUsingSecret("b"))
		store.RegisterPod(podUsingSecret("c"))
		api.watches()
		began := time.Now()
		time.AfterFunc(90*time.Second, func() { api.Replace([]*v1.Secret{replacement}) })
		if got, err := store.Secret(t.Context(), "a", "", "s"); got != old || time.Since(began) > 0 {
			t.Errorf("the running pod got %v, %v after %s", got, err, time.Since(began))
		}
		if got, err := store.Secret(t.Context(), "c", "", "s"); got != replacement {
			t.Errorf("a new pod got %v, %v", got, err)
		}
	})
}

func TestLocalObjects(t *testing.T) {
	store, changes := New(nil, nil), 0
	store.OnChange(func(types.UID) { changes++ })
	store.RegisterPod(podUsingSecret("a"))
	if _, err := store.Secret(t.Context(), "a", "", "s"); !apierrors.IsNotFound(err) {
		t.Errorf("before: %v", err)
	}
	store.SetLocal("file", []*v1.Secret{secret("1")}, nil)
	store.SetLocal("http", []*v1.Secret{secret("2")}, nil)
	store.SetLocal("http", nil, nil)
	if _, err := store.Secret(t.Context(), "a", "", "s"); err != nil || changes != 1 {
		t.Errorf("after: %v, and %d changes, want 1", err, changes)
	}
}

func TestTokenRenewal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, issued := New(nil, nil), 0
		var failure error = apierrors.NewForbidden(v1.Resource("pods"), "a", nil)
		store.tokens.create = func(_ context.Context, _, _ string, r *authenticationv1.TokenRequest) (*authenticationv1.TokenRequest, error) {
			if err := failure; err != nil {
				if apierrors.IsForbidden(err) { // Only the first time, as just after binding.
					failure = nil
				}
				return nil, err
			}
			issued++
			r.Status = authenticationv1.TokenRequestStatus{Token: fmt.Sprint(issued), ExpirationTimestamp: metav1.NewTime(time.Now().Add(1000 * time.Second))}
			return r, nil
		}
		for _, step := range []struct {
			name    string
			seconds time.Duration
			down    bool
			want    string
		}{
			{"first", 0, false, "1"}, {"still fresh", 780, false, "1"}, {"renewed at four fifths", 21, false, "2"},
			{"renewal fails", 900, true, "2"}, {"expired", 101, true, ""}, {"recovered", 0, false, "3"},
		} {
			time.Sleep(step.seconds * time.Second)
			if step.down {
				failure = errors.New("down")
			} else if issued > 0 {
				failure = nil
			}
			if got, _, err := store.Token(t.Context(), podUsingSecret("a"), "", 1000); got.Token != step.want || (err != nil) != (step.want == "") {
				t.Errorf("%s: got %q, %v; want %q", step.name, got.Token, err, step.want)
			}
		}
	})
}
