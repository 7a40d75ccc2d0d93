// Package offline lets a node start the pods that it had while its API server
// cannot be reached (--offline-boot). The kubelet has no counterpart.
//
// A [Cache] stands between the API server and the parts that need its objects.
// While the server answers, the cache passes everything through, and stores each
// running pod in a bundle with the objects that it needs. If no list of pods has
// arrived a while after the agent started, the cache restores the stored pods and
// serves their objects, until the first list arrives.
//
// A restore does not count as a report from the API source: it removes nothing,
// and pods that are not stored are left as they are.
//
// # Concurrency
//
// Only [Cache.Run] touches the disk. The other methods are safe for concurrent
// use, and mark pods as dirty for it. Cache.mu is held across calls to [Pods], so
// that a restore can never overtake the first list.
package offline

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"deckhand/internal/sleep"
	"deckhand/internal/wake"
)

const (
	// minWriteInterval is the minimum time between two rounds of writes, which spares flash storage.
	minWriteInterval = time.Second
	// retryInterval is the time until a bundle that could not be written is tried again.
	retryInterval = 10 * time.Second
)

// Pods is the set that runs the pods.
type Pods interface {
	ReplaceAPI([]*v1.Pod)
	UpdateAPI(*v1.Pod)
	DeleteAPI(*v1.Pod)
	// RestoreAPI takes pods that the API server gave to an earlier agent.
	RestoreAPI([]*v1.Pod)
}

// Objects are the live Secrets, ConfigMaps and tokens.
type Objects interface {
	Secret(ctx context.Context, pod types.UID, namespace, name string) (*v1.Secret, error)
	ConfigMap(ctx context.Context, pod types.UID, namespace, name string) (*v1.ConfigMap, error)
	Token(ctx context.Context, pod *v1.Pod, audience string, seconds int64) (authenticationv1.TokenRequestStatus, time.Time, error)
}

// Services are the live Services.
type Services interface {
	LinkedTo(ctx context.Context, pod *v1.Pod, static bool) ([]*v1.Service, error)
}

// Volumes read claims and volumes from the API server.
type Volumes struct {
	Claim  func(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error)
	Volume func(ctx context.Context, name string) (*v1.PersistentVolume, error)
}

// Options are a cache's dependencies.
type Options struct {
	Store Store
	// Wait is how long the API server is given before the stored pods start.
	Wait     time.Duration
	Objects  Objects
	Services Services
	Volumes  Volumes
	// Reconnected is called for each restored pod when the API server is back,
	// so that its objects are read again. It must not block.
	Reconnected func(types.UID)
}

// A Cache keeps the store up to date, and serves from it while the API server is unreachable.
type Cache struct {
	// Pods must be set before Run.
	Pods Pods

	store       Store
	wait        time.Duration
	objects     Objects
	services    Services
	volumes     Volumes
	reconnected func(types.UID)
	wake        wake.Signal // tells Run that there are dirty pods

	mu       sync.Mutex
	listed   bool // the first list of pods has arrived
	live     map[types.UID]livePod
	dirty    sets.Set[types.UID] // the pods whose bundle must be written or removed
	restored []*bundle           // nil except between a restore and the first list
}

// A livePod is a pod that the API server has, with the tokens that were issued for it.
type livePod struct {
	pod    *v1.Pod
	tokens []token
}

// New returns a cache. It does no I/O.
func New(o Options) *Cache {
	return &Cache{
		store: o.Store, wait: o.Wait, objects: o.Objects, services: o.Services, volumes: o.Volumes, reconnected: o.Reconnected,
		live: map[types.UID]livePod{}, dirty: sets.New[types.UID](),
	}
}

// ReplaceAPI takes all the pods that the API server has for the node.
func (c *Cache) ReplaceAPI(pods []*v1.Pod) {
	c.mu.Lock()
	before, restored := c.live, c.restored
	c.listed = true
	c.restored = nil
	c.live = map[types.UID]livePod{}
	for _, pod := range pods {
		c.live[pod.UID] = livePod{pod, before[pod.UID].tokens}
	}
	c.markDirtyLocked(slices.Collect(maps.Keys(before))...)
	c.markDirtyLocked(slices.Collect(maps.Keys(c.live))...)
	c.Pods.ReplaceAPI(pods)
	c.mu.Unlock()
	for _, b := range restored {
		c.reconnected(b.Pod.UID)
	}
}

// UpdateAPI takes a pod that is new or has changed.
func (c *Cache) UpdateAPI(pod *v1.Pod) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.live[pod.UID] = livePod{pod, c.live[pod.UID].tokens}
	c.markDirtyLocked(pod.UID)
	c.Pods.UpdateAPI(pod)
}

// DeleteAPI takes the last state of a pod whose object has gone.
func (c *Cache) DeleteAPI(pod *v1.Pod) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.live, pod.UID)
	c.markDirtyLocked(pod.UID)
	c.Pods.DeleteAPI(pod)
}

// ObjectsChanged says that a Secret or a ConfigMap of a pod has changed.
func (c *Cache) ObjectsChanged(uid types.UID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.live[uid].pod != nil {
		c.markDirtyLocked(uid)
	}
}

// ServicesChanged says that the Services of a namespace have changed. "" means any namespace.
func (c *Cache) ServicesChanged(namespace string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for uid, h := range c.live {
		if namespace == "" || namespace == h.pod.Namespace {
			c.markDirtyLocked(uid)
		}
	}
}

// markDirtyLocked asks Run to bring the pods' bundles up to date.
func (c *Cache) markDirtyLocked(uids ...types.UID) {
	c.dirty.Insert(uids...)
	c.wake.Fire()
}

// Run restores the stored pods if the API server does not answer in time, and
// then keeps the store up to date until ctx ends.
func (c *Cache) Run(ctx context.Context) {
	logger := klog.FromContext(ctx)
	stored, err := c.store.list()
	if err != nil {
		logger.Error(err, "Cannot read the store of --offline-boot")
	}
	timeout := time.After(c.wait)
	for listed := false; !listed; {
		select {
		case <-ctx.Done():
			return
		case <-c.wake.C(): // No pod is marked dirty before the first list.
			listed = true
		case <-timeout:
			c.restore(logger, stored)
		}
	}
	again := stored // The first round also removes the pods that were deleted meanwhile.
	for {
		again = c.writeAll(ctx, again)
		var due <-chan time.Time
		if len(again) > 0 {
			due = time.After(retryInterval)
		}
		sleep.For(ctx, minWriteInterval)
		select {
		case <-ctx.Done():
			return
		case <-c.wake.C():
		case <-due:
		}
	}
}

// writeAll brings the given bundles and the dirty ones up to date, and returns those that failed.
func (c *Cache) writeAll(ctx context.Context, also []types.UID) (failed []types.UID) {
	c.mu.Lock()
	var toWrite []livePod
	var gone []types.UID
	for uid := range c.dirty.Insert(also...) {
		if h := c.live[uid]; h.pod != nil && shouldStore(h.pod) {
			toWrite = append(toWrite, h)
		} else {
			gone = append(gone, uid)
		}
	}
	clear(c.dirty)
	c.mu.Unlock()

	var first error
	note := func(uid types.UID, err error) {
		if err != nil {
			failed = append(failed, uid)
			if first == nil {
				first = fmt.Errorf("pod %s: %w", uid, err)
			}
		}
	}
	for _, uid := range gone { // These come first: they wait for no API server, and need no space.
		note(uid, c.store.remove(uid))
	}
	for _, h := range toWrite {
		note(h.pod.UID, c.write(ctx, h))
	}
	if first != nil && ctx.Err() == nil {
		klog.FromContext(ctx).Error(first, "The store of --offline-boot is out of date; trying again", "pods", len(failed))
	}
	return failed
}

func (c *Cache) write(ctx context.Context, h livePod) error {
	old, err := c.store.load(h.pod.UID)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		klog.FromContext(ctx).Info("Replacing a stored pod that cannot be read", "pod", klog.KObj(h.pod), "err", err)
	}
	fresh, err := c.buildBundle(ctx, h, old)
	if err != nil {
		return err
	}
	return c.store.save(h.pod.UID, old, fresh)
}
