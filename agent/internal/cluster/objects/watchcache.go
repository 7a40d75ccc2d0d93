package objects

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"deckhand/agent/internal/cluster/kube"
)

// firstReadTimeout is how long a reader waits for an object's first list before it
// gets an error. The watch goes on, and its result is announced as a change.
// The reader waits again if other first lists have arrived meanwhile: in a burst of pods,
// its own is merely queued behind the client's rate limit.
const firstReadTimeout = 3 * time.Second

var errNoAnswer = errors.New("the API server has not answered yet")

type key = types.NamespacedName

// A source is one namespace's objects of one kind in the API server.
type source[T any] interface {
	Get(ctx context.Context, name string) (*T, error)
	Watch(ctx context.Context, name string, handler kube.Handler[T])
}

type byNameSource[T any] struct{ kube.Resource[T] }

func (n byNameSource[T]) Watch(ctx context.Context, name string, handler kube.Handler[T]) {
	n.ListAndWatch(ctx, kube.ByName(name), handler)
}

// A watchCache holds the objects of one kind that pods refer to, with one watch
// for each object. mu guards the maps and all entries. It is not held while
// notify runs or a reader waits.
type watchCache[T any] struct {
	kind       string
	api        func(namespace string) source[T] // nil with no cluster
	immutable  func(*T) bool
	runner     *runner
	notify     func([]types.UID)
	firstLists *atomic.Uint64 // counts those that have arrived, for all of a store's caches

	mu      sync.Mutex
	entries map[key]*entry[T]
	podKeys map[types.UID]sets.Set[key] // the objects that each pod refers to
	local   map[key]*T                  // the objects from manifests, with no cluster
}

// An entry is one cached object.
type entry[T any] struct {
	pods           sets.Set[types.UID] // those that refer to it
	holders        sets.Set[types.UID] // those that had an immutable object before the current watch began to read it again
	watch          *watch              // nil while nothing is watched
	object         *T                  // nil if it does not exist
	listed         bool                // the current watch's first list has arrived
	readerTimedOut bool                // a reader gave up before that, and must be notified
	firstList      chan struct{}       // closed when listed is set
	failures       int                 // of the current watch
	lastErr        error
}

// A watch is compared by address, so that a late callback from a stopped one is ignored.
type watch struct{ stop context.CancelFunc }

func newWatchCache[T any](kind string, store *Store, immutable func(*T) bool) *watchCache[T] {
	return &watchCache[T]{kind: kind, runner: store.runner, notify: store.notify, firstLists: &store.firstLists, immutable: immutable,
		entries: map[key]*entry[T]{}, podKeys: map[types.UID]sets.Set[key]{}}
}

// setPodKeys replaces the objects that a pod refers to, and starts and stops watches to match.
func (s *watchCache[T]) setPodKeys(uid types.UID, keys sets.Set[key]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for k := range s.podKeys[uid].Difference(keys) {
		e := s.entries[k]
		e.pods.Delete(uid)
		e.holders.Delete(uid)
		if len(e.pods) == 0 {
			e.stopWatchLocked()
			delete(s.entries, k)
		}
	}
	for k := range keys.Difference(s.podKeys[uid]) {
		e := s.entries[k]
		if e == nil {
			e = &entry[T]{pods: sets.New[types.UID]()}
			s.entries[k] = e
		}
		// An immutable object is read again for each new pod, since it may
		// have been deleted and made anew.
		if e.watch == nil && s.api != nil {
			e.holders = e.pods.Clone()
			s.startWatchLocked(k, e)
		}
		e.pods.Insert(uid)
	}
	s.podKeys[uid] = keys
	if len(keys) == 0 {
		delete(s.podKeys, uid)
	}
}

func (e *entry[T]) stopWatchLocked() {
	if e.watch != nil {
		e.watch.stop()
		e.watch = nil
	}
}

func (s *watchCache[T]) startWatchLocked(k key, e *entry[T]) {
	w := &watch{}
	e.watch = w
	e.listed = false
	e.firstList = make(chan struct{})
	e.failures, e.lastErr = 0, errNoAnswer
	w.stop = s.runner.start(func(ctx context.Context) {
		s.api(k.Namespace).Watch(ctx, k.Name, kube.Handler[T]{
			Replace: func(all []*T) {
				var object *T
				if len(all) > 0 {
					object = all[0]
				}
				s.notify(s.set(e, w, object))
			},
			Update: func(object *T) { s.notify(s.set(e, w, object)) },
			Delete: func(*T) { s.notify(s.set(e, w, nil)) },
			Error: func(err error) {
				s.mu.Lock()
				defer s.mu.Unlock()
				if e.watch == w {
					e.failures, e.lastErr = e.failures+1, err
				}
			},
		})
	})
}

// set stores an object from a watch, and returns the pods to notify.
func (s *watchCache[T]) set(e *entry[T], w *watch, object *T) []types.UID {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e.watch != w {
		return nil
	}
	changed := e.readerTimedOut || ((e.listed || e.object != nil) && !reflect.DeepEqual(e.object, object))
	if !e.listed {
		close(e.firstList)
		s.firstLists.Add(1)
	}
	e.object = object
	e.listed = true
	e.readerTimedOut = false
	if object != nil && s.immutable(object) {
		e.stopWatchLocked()
	}
	if !changed {
		return nil
	}
	return e.pods.UnsortedList()
}

// get returns an object for a pod. One that already has it does not wait while it is read again for another.
func (s *watchCache[T]) get(ctx context.Context, pod types.UID, k key) (*T, error) {
	s.mu.Lock()
	e, local := s.entries[k], s.local[k]
	var reply chan struct{}
	var waiting bool
	if e != nil {
		reply, waiting = e.firstList, !e.holders.Has(pod)
	}
	s.mu.Unlock()
	switch {
	case s.api == nil:
		return s.orNotFound(k, local)
	case e == nil:
		return s.api(k.Namespace).Get(ctx, k.Name)
	}
	for waiting {
		arrived := s.firstLists.Load()
		select {
		case <-reply:
			waiting = false
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(firstReadTimeout):
			waiting = s.firstLists.Load() > arrived && s.worthWaiting(e)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !e.listed && e.object == nil {
		e.readerTimedOut = true
		// Not wrapped: a list's own 404 must not read as an absent object.
		return nil, fmt.Errorf("cannot read %s %q yet: %s", s.kind, k.Name, e.lastErr.Error())
	}
	return s.orNotFound(k, e.object)
}

// worthWaiting reports whether an entry's first list has yet to fail, and so may be queued.
// One refusal does not count: just after a pod is bound the server refuses its objects, and the retry joins the end of the queue.
func (s *watchCache[T]) worthWaiting(e *entry[T]) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return e.watch != nil && (e.failures == 0 || e.failures == 1 && apierrors.IsForbidden(e.lastErr))
}

func (s *watchCache[T]) orNotFound(k key, object *T) (*T, error) {
	if object == nil {
		return nil, notFound(s.kind, k.Name)
	}
	return object, nil
}

func (s *watchCache[T]) setLocal(objects map[key]*T) {
	if s.api != nil {
		return
	}
	pods := sets.New[types.UID]()
	s.mu.Lock()
	for k, e := range s.entries {
		if !reflect.DeepEqual(s.local[k], objects[k]) {
			pods.Insert(e.pods.UnsortedList()...)
		}
	}
	s.local = objects
	s.mu.Unlock()
	s.notify(pods.UnsortedList())
}

func notFound(kind, name string) error {
	return apierrors.NewNotFound(v1.Resource(kind), name)
}

func byKey[P metav1.Object](objects []P) map[key]P {
	index := map[key]P{}
	for _, o := range objects {
		index[key{Namespace: o.GetNamespace(), Name: o.GetName()}] = o
	}
	return index
}
