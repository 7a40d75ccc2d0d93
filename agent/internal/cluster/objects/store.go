// Package objects supplies pods with their Secrets, ConfigMaps, trust bundles,
// service account tokens and certificates. Its counterparts in the kubelet are
// the secret, configmap, token, clustertrustbundle and podcertificate managers.
//
// One watch serves all pods that refer to an object. It ends when the last of
// them is unregistered, or once the object turns out to be immutable. An error
// from the API server, such as a 403, is never reported as NotFound. With no
// cluster, the objects are those given to [Store.SetLocal].
//
// # Concurrency
//
// A [Store] is safe for concurrent use. Each cache and manager in it has its own
// lock, which is never held across a request. Watches and renewals run in
// goroutines that [Store.Run] owns. Returned objects are shared and must not be modified.
package objects

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"deckhand/agent/internal/cluster/kube"
)

// A Store holds the objects that the node's pods refer to.
type Store struct {
	secrets      *watchCache[v1.Secret]
	configMaps   *watchCache[v1.ConfigMap]
	bundles      *watchCache[bundleSet]
	tokens       *tokenManager
	certificates *certificateManager
	runner       *runner
	firstLists   atomic.Uint64

	mu          sync.Mutex
	subscribers []func(types.UID)

	localMu sync.Mutex
	local   map[string]localObjects // by source
}

// New returns a store. client is nil when there is no cluster; node returns the Node, or nil until it is known.
func New(client *kube.Client, node func() *v1.Node) *Store {
	s := &Store{runner: &runner{}, tokens: newTokenManager(), local: map[string]localObjects{}}
	s.secrets = newWatchCache("secret", s, func(o *v1.Secret) bool { return ptr.Deref(o.Immutable, false) })
	s.configMaps = newWatchCache("configmap", s, func(o *v1.ConfigMap) bool { return ptr.Deref(o.Immutable, false) })
	s.bundles = newWatchCache("clustertrustbundle", s, func(*bundleSet) bool { return false })
	s.certificates = &certificateManager{client: client, node: node, runner: s.runner, notify: s.notify, pods: map[types.UID]map[projection]*credential{}}
	if client != nil {
		s.bundles.api = func(field string) source[bundleSet] { return bundleSource{field, client.ClusterTrustBundles()} }
		s.secrets.api = func(namespace string) source[v1.Secret] { return byNameSource[v1.Secret]{client.Secrets(namespace)} }
		s.configMaps.api = func(namespace string) source[v1.ConfigMap] {
			return byNameSource[v1.ConfigMap]{client.ConfigMaps(namespace)}
		}
		s.tokens.create = client.CreateToken
	}
	return s
}

// Run runs the watches and renewals until ctx ends, and returns after they have stopped.
func (s *Store) Run(ctx context.Context) { s.runner.run(ctx) }

// RegisterPod starts watching the objects that a pod refers to, and releases those
// that an earlier version of it referred to. It does not block.
func (s *Store) RegisterPod(pod *v1.Pod) {
	refs := referencesOf(pod)
	s.secrets.setPodKeys(pod.UID, refs.secrets)
	s.configMaps.setPodKeys(pod.UID, refs.configMaps)
	s.bundles.setPodKeys(pod.UID, refs.bundles)
	if refs.certificates > 0 {
		s.certificates.register(pod.UID)
	}
}

// UnregisterPod releases a pod's objects, and drops its tokens and keys.
func (s *Store) UnregisterPod(uid types.UID) {
	s.secrets.setPodKeys(uid, nil)
	s.configMaps.setPodKeys(uid, nil)
	s.bundles.setPodKeys(uid, nil)
	s.tokens.unregister(uid)
	s.certificates.unregister(uid)
}

// Secret returns a Secret for a pod. The error for one that does not exist matches
// apierrors.IsNotFound. If a registered pod refers to it, it comes from the cache,
// after a wait for the first list. Otherwise it is read from the API server.
func (s *Store) Secret(ctx context.Context, pod types.UID, namespace, name string) (*v1.Secret, error) {
	return s.secrets.get(ctx, pod, key{Namespace: namespace, Name: name})
}

// ConfigMap is like [Store.Secret].
func (s *Store) ConfigMap(ctx context.Context, pod types.UID, namespace, name string) (*v1.ConfigMap, error) {
	return s.configMaps.get(ctx, pod, key{Namespace: namespace, Name: name})
}

// SetLocal replaces the objects from one manifest source of a node that has no
// cluster. If two sources define the same name, the source that sorts first wins.
// With a cluster it has no effect.
func (s *Store) SetLocal(source string, secrets []*v1.Secret, configMaps []*v1.ConfigMap) {
	s.localMu.Lock()
	defer s.localMu.Unlock()
	s.local[source] = localObjects{secrets, configMaps}
	var all localObjects
	for _, source := range slices.Backward(slices.Sorted(maps.Keys(s.local))) {
		all = localObjects{append(all.secrets, s.local[source].secrets...), append(all.configMaps, s.local[source].configMaps...)}
	}
	s.secrets.setLocal(byKey(all.secrets))
	s.configMaps.setLocal(byKey(all.configMaps))
}

type localObjects struct {
	secrets    []*v1.Secret
	configMaps []*v1.ConfigMap
}

// OnChange registers a function that is called for each pod that refers to an object
// that was added, changed or deleted. The function must not block.
func (s *Store) OnChange(changed func(pod types.UID)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.subscribers = append(s.subscribers, changed)
}

func (s *Store) notify(pods []types.UID) {
	s.mu.Lock()
	subscribers := s.subscribers
	s.mu.Unlock()
	for _, uid := range pods {
		for _, changed := range subscribers {
			changed(uid)
		}
	}
}
