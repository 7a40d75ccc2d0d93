// Package status is the only writer of pod status and of mirror pods. Its
// counterparts in the kubelet are the status manager and the mirror client.
//
// For each pod it holds the newest local status, from [Writer.Publish], and the
// API server's object, from [Writer.Observe], and writes when they differ. A
// change of readiness or a terminal phase is written at once. Any other change
// waits a moment for the next, so a pod that starts quickly costs a single
// write. A pod's final status is written before its object is deleted.
//
// # Concurrency
//
// All methods are safe for concurrent use, and none but Run waits for the API
// server. Each pod with something to write has one goroutine, so a pod's writes
// are in order, and pods are written side by side. Writer.mu guards all the
// state, and is never held across a request.
package status

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/cluster/kube"
	"deckhand/agent/internal/podstate"
	"deckhand/internal/backoff"
	"deckhand/internal/sleep"
	"deckhand/internal/wake"
)

const (
	// A change that is not urgent waits coalesceDelay for the next one. A run of
	// such changes is written after maxCoalesceDelay at the latest.
	coalesceDelay    = 500 * time.Millisecond
	maxCoalesceDelay = 2 * time.Second
	// maxNonUrgentWrites bounds such writes in flight, which leaves most of the
	// client's rate limit to the urgent ones.
	maxNonUrgentWrites = 2
	// One pod gets writeBurst writes at once, and then one each writeRefill. That bounds
	// the load when another writer, or a server restored from backup, keeps undoing the status.
	writeBurst  = 10
	writeRefill = time.Second
)

// A Writer writes to one API server. With a nil client it does nothing.
type Writer struct {
	client *kube.Client
	node   func() *v1.Node // nil until it is registered
	slots  chan struct{}   // a semaphore of maxNonUrgentWrites
	wake   wake.Signal     // tells Run that starting has entries

	mu         sync.Mutex
	entries    map[key]*entry
	starting   []*entry                      // those whose goroutine Run has yet to start
	staticPods map[types.NamespacedName]bool // nil until all static pods are known
}

// A key is the UID of a pod from the API, or the name of a static pod, whose
// mirror outlives changes to its manifest.
type key struct {
	uid  types.UID
	name types.NamespacedName
}

func keyOf(pod *v1.Pod, static bool) key {
	if static {
		return key{name: types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}}
	}
	return key{uid: pod.UID}
}

// An entry is one pod's state, and what its goroutine needs.
type entry struct {
	key
	busy    bool        // it has a goroutine, or is about to get one
	changed wake.Signal // tells that goroutine that the state has changed
	limiter *rate.Limiter
	err     error // set from the second failed write in a row
	podState
}

// A podState is both sides' versions of one pod. Its pointers are replaced and
// their targets never modified, so a copy can be used without the lock.
type podState struct {
	local     *v1.Pod // with the status to write
	deletable bool
	remote    *v1.Pod // as the API server has it; nil if it has none
	version   string  // the newest resourceVersion seen
	// sent is the last status written, and stored is the server's reply to it.
	// They can differ: the server drops the fields of features that it has turned off.
	sent, stored *v1.PodStatus
	deleted      bool // the deletion of remote has been requested
}

// New returns a writer. node returns the Node, or nil until it is registered.
func New(client *kube.Client, node func() *v1.Node) *Writer {
	return &Writer{client: client, node: node, entries: map[key]*entry{}, slots: make(chan struct{}, maxNonUrgentWrites)}
}

// Publish sets a pod's local status. deletable means that the pod's object may be
// deleted from the API server once that status is written.
func (w *Writer) Publish(pod *v1.Pod, static, deletable bool) {
	pod = withTruncatedMessages(pod)
	w.update(keyOf(pod, static), static, func(v *podState) { v.local, v.deletable = pod, deletable })
}

// Observe records a pod or a mirror pod as the API server has it. An older
// version than the last is ignored.
func (w *Writer) Observe(pod *v1.Pod) {
	w.update(keyOf(pod, IsMirror(pod)), true, func(v *podState) { v.observe(pod) })
}

// ObserveListed is [Writer.Observe] for a pod from a list. A list reads the newest
// state, so it is accepted even if a restore from backup has lowered the version.
func (w *Writer) ObserveListed(pod *v1.Pod) {
	w.update(keyOf(pod, IsMirror(pod)), true, func(v *podState) { v.reset(pod) })
}

// ObserveGone records that the API server no longer has a pod or a mirror pod.
func (w *Writer) ObserveGone(pod *v1.Pod) {
	w.update(keyOf(pod, IsMirror(pod)), false, func(v *podState) { v.observeDeleted(pod) })
}

func (v *podState) observe(pod *v1.Pod) {
	if order, err := resourceversion.CompareResourceVersion(pod.ResourceVersion, v.version); err != nil || order >= 0 {
		if v.remote == nil || v.remote.UID != pod.UID {
			v.sent = nil
			v.stored = nil
			v.deleted = false
		}
		v.remote, v.version = pod, pod.ResourceVersion
	}
}

// reset takes pod as the newest, whatever versions were seen before.
func (v *podState) reset(pod *v1.Pod) {
	v.version = ""
	v.observe(pod)
}

func (v *podState) observeDeleted(pod *v1.Pod) {
	if v.remote != nil && v.remote.UID == pod.UID {
		v.remote = nil
	}
}

// SetStatic sets the names of all static pods. Mirror pods with other names are deleted.
func (w *Writer) SetStatic(names map[types.NamespacedName]bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.staticPods = names
	for _, e := range w.entries {
		if e.uid == "" {
			if !names[e.name] {
				e.local = nil
			}
			w.scheduleLocked(e)
		}
	}
}

// MirrorUID returns the UID of a static pod's mirror, if it has one.
func (w *Writer) MirrorUID(pod *v1.Pod) types.UID {
	w.mu.Lock()
	defer w.mu.Unlock()
	if e := w.entries[keyOf(pod, true)]; e != nil && e.remote != nil && isMirrorOf(e.remote, pod) {
		return e.remote.UID
	}
	return ""
}

// Pending returns how many pods have something left to write.
func (w *Writer) Pending() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	count := 0
	for _, e := range w.entries {
		if e.busy {
			count++
		}
	}
	return count
}

// update changes a pod's state under the lock, and schedules any write that it calls for.
func (w *Writer) update(k key, create bool, change func(*podState)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.entries[k] == nil && create && w.client != nil {
		w.entries[k] = &entry{key: k, limiter: rate.NewLimiter(rate.Every(writeRefill), writeBurst)}
	}
	if e := w.entries[k]; e != nil {
		change(&e.podState)
		w.scheduleLocked(e)
	}
}

// scheduleLocked wakes or starts an entry's goroutine, or drops an entry that is no longer needed.
func (w *Writer) scheduleLocked(e *entry) {
	switch {
	case e.busy:
		e.changed.Fire()
	case w.nextWriteLocked(e) != noWrite:
		e.busy = true
		w.starting = append(w.starting, e)
		w.wake.Fire()
	case e.remote == nil && (e.uid != "" || e.local == nil):
		delete(w.entries, e.key)
	}
}

// A writeKind is the next request that a pod needs.
type writeKind int

const (
	noWrite writeKind = iota
	createMirror
	deleteObject
	writeStatus
)

func (w *Writer) nextWriteLocked(e *entry) writeKind {
	mirror := e.uid == ""
	switch {
	case e.remote == nil && mirror && e.local != nil:
		return createMirror
	case e.remote == nil:
		return noWrite
	case mirror && e.local == nil:
		if w.staticPods != nil && !w.staticPods[e.name] {
			return deleteObject
		}
	case e.local == nil:
	case mirror && (!isMirrorOf(e.remote, e.local) || e.remote.DeletionTimestamp != nil && !e.deleted):
		return deleteObject
	case !e.upToDate():
		return writeStatus
	case e.deletable && !e.deleted:
		return deleteObject
	}
	return noWrite
}

// Run writes until ctx ends.
func (w *Writer) Run(ctx context.Context) {
	var writers sync.WaitGroup
	defer writers.Wait()
	for {
		w.mu.Lock()
		for _, e := range w.starting {
			writers.Go(func() { w.syncPod(ctx, e) })
		}
		w.starting = nil
		w.mu.Unlock()
		select {
		case <-ctx.Done():
			return
		case <-w.wake.C():
		}
	}
}

// syncPod writes for one pod until nothing is left to write.
func (w *Writer) syncPod(ctx context.Context, e *entry) {
	retry := backoff.Exponential{Initial: 100 * time.Millisecond, Max: 5 * time.Second}
	failing := false
	// A write that is not urgent first waits for coalesced, and then for a slot.
	coalesced := time.After(coalesceDelay)
	deadline := time.Now().Add(maxCoalesceDelay)
	var slots chan struct{} // nil until coalesced has fired
	hasSlot := false
	release := func() {
		if hasSlot {
			<-w.slots
		}
		hasSlot = false
	}
	defer release()
	for ctx.Err() == nil {
		w.mu.Lock()
		next := w.nextWriteLocked(e)
		v := e.podState
		if next == noWrite {
			e.busy, e.err = false, nil
			w.scheduleLocked(e)
		}
		w.mu.Unlock()
		if next == noWrite {
			return
		}
		if next == writeStatus && !v.urgent() && !hasSlot {
			select {
			case <-ctx.Done():
			case <-e.changed.C():
				coalesced = time.After(min(coalesceDelay, time.Until(deadline)))
			case <-coalesced:
				slots = w.slots
			case slots <- struct{}{}:
				hasSlot = true
			}
			continue
		}
		if !e.limiter.Allow() {
			release()
			sleep.For(ctx, writeRefill)
			continue
		}
		began := time.Now()
		err := w.write(ctx, e, next, v)
		release()
		if logger := klog.FromContext(ctx).V(4); logger.Enabled() {
			what := map[writeKind]string{writeStatus: "status", createMirror: "mirror", deleteObject: "deletion"}[next]
			logger.Info("Wrote a pod to the API server", "pod", v.ref(), "what", what, "duration", time.Since(began), "err", err)
		}
		if err == nil || failing && !apierrors.IsNotFound(err) {
			w.setError(e, v, err)
		}
		if err == nil {
			retry.Reset()
			failing = false
			coalesced = time.After(coalesceDelay)
			deadline = time.Now().Add(maxCoalesceDelay)
			slots = nil
			continue
		}
		if !failing && ctx.Err() == nil && !apierrors.IsNotFound(err) {
			klog.FromContext(ctx).Error(err, "Cannot write a pod to the API server; trying again", "pod", v.ref())
		}
		failing = true
		sleep.For(ctx, kube.RetryAfter(err)+retry.Next())
	}
}

func (w *Writer) setError(e *entry, v podState, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	e.err = nil
	if err != nil {
		e.err = fmt.Errorf("pod %s: %w", v.ref(), err)
	}
}

// Failure returns the error of a pod whose writes keep failing, or nil. Of several, it is the first by name.
func (w *Writer) Failure() (first error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, e := range w.entries {
		if e.err != nil && (first == nil || e.err.Error() < first.Error()) {
			first = e.err
		}
	}
	return first
}

func (v *podState) ref() klog.ObjectRef {
	if v.local != nil {
		return klog.KObj(v.local)
	}
	return klog.KObj(v.remote)
}

// write makes the request for v, a copy of e's state, and records the result in e.
func (w *Writer) write(ctx context.Context, e *entry, next writeKind, v podState) error {
	switch next {
	case createMirror:
		mirror, err := w.createMirror(ctx, v.local)
		if err == nil {
			w.record(e, func(now *podState) { now.reset(mirror) })
		}
		return err
	case writeStatus:
		if mustDelete, err := w.patchStatus(ctx, e, v); !mustDelete {
			return err
		}
	}
	err := w.client.Pods(v.remote.Namespace).Delete(ctx, v.remote.Name,
		metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(v.remote.UID))})
	if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
		return err
	}
	w.record(e, func(now *podState) {
		now.deleted = true
		if e.uid == "" || next == writeStatus {
			now.observeDeleted(v.remote)
		}
	})
	return nil
}

// patchStatus writes v's status, or finds that the object must be deleted without it.
func (w *Writer) patchStatus(ctx context.Context, e *entry, v podState) (mustDelete bool, err error) {
	pods := w.client.Pods(v.remote.Namespace)
	reply, err := pods.Patch(ctx, v.remote.Name, types.StrategicMergePatchType, v.patch(), "status")
	// The server may refuse to let a container leave "terminated". A mirror is then
	// replaced. Any other pod gets the rest of its status.
	if rest, differs := v.keepingTerminated(err); differs {
		if e.uid == "" {
			return true, err
		}
		reply, err = pods.Patch(ctx, v.remote.Name, types.StrategicMergePatchType, rest.patch(), "status")
	}
	if err != nil {
		// A status that the server will never accept must not keep a deleted pod for ever.
		return v.deletable && (apierrors.IsInvalid(err) || kube.IsTooLarge(err)), err
	}
	w.record(e, func(now *podState) {
		if now.remote != nil && now.remote.UID == reply.UID {
			if now.remote == v.remote { // The reply is newer than what the write began from.
				now.reset(reply)
			} else {
				now.observe(reply)
			}
			now.sent, now.stored = &v.local.Status, &reply.Status
		}
	})
	return false, nil
}

// record changes the state of an entry from its own goroutine, which then looks for the next write by itself.
func (w *Writer) record(e *entry, change func(*podState)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change(&e.podState)
}

// urgent reports whether Services or controllers are waiting for the change.
func (v *podState) urgent() bool {
	ready := func(status *v1.PodStatus) bool {
		condition := podstate.Condition(status, v1.PodReady)
		return condition != nil && condition.Status == v1.ConditionTrue
	}
	return podstate.Terminal(v.local.Status.Phase) || ready(&v.local.Status) != ready(&v.remote.Status)
}
