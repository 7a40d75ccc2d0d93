package objects

import (
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"deckhand/agent/internal/cluster/kube"
)

// A bundleSet is the ClusterTrustBundles of one name or one signer, by name.
type bundleSet map[string]*kube.ClusterTrustBundle

// bundleKey returns the cache key of the bundles that a projection selects. Bundles
// have no namespace, so the key holds a field's name there, and its value as the name.
func bundleKey(source *v1.ClusterTrustBundleProjection) key {
	if source.Name != nil {
		return key{Namespace: "metadata.name", Name: *source.Name}
	}
	return key{Namespace: "spec.signerName", Name: ptr.Deref(source.SignerName, "")}
}

// A bundleSource presents all the bundles with one value of a field as a single
// object, so that a watchCache can hold them.
type bundleSource struct {
	field string
	api   kube.Versions[kube.ClusterTrustBundle]
}

func (bundleSource) Get(context.Context, string) (*bundleSet, error) {
	return nil, errors.New("no running pod asks for it")
}

func (b bundleSource) Watch(ctx context.Context, value string, handler kube.Handler[bundleSet]) {
	set := bundleSet{}
	publish := func() { handler.Update(new(maps.Clone(set))) }
	b.api.ListAndWatch(ctx, fields.OneTermEqualSelector(b.field, value).String(), kube.Handler[kube.ClusterTrustBundle]{
		Replace: func(all []*kube.ClusterTrustBundle) {
			clear(set)
			for _, bundle := range all {
				set[bundle.Name] = bundle
			}
			publish()
		},
		Update: func(bundle *kube.ClusterTrustBundle) {
			set[bundle.Name] = bundle
			publish()
		},
		Delete: func(bundle *kube.ClusterTrustBundle) {
			delete(set, bundle.Name)
			publish()
		},
		Error: handler.Error,
	})
}

// TrustAnchors returns the certificates of the bundles that a registered pod's
// projection selects, in PEM, without duplicates and in a fixed order.
func (s *Store) TrustAnchors(ctx context.Context, source *v1.ClusterTrustBundleProjection) ([]byte, error) {
	selector := labels.Everything()
	missing := "ClusterTrustBundle %q does not exist"
	if source.Name == nil {
		var err error
		selector, err = metav1.LabelSelectorAsSelector(source.LabelSelector)
		if err != nil {
			return nil, fmt.Errorf("clusterTrustBundle.labelSelector: %w", err)
		}
		missing = "no ClusterTrustBundle of the signer %q matches the labelSelector, of which {} matches all"
	}
	selection := bundleKey(source)
	set, err := s.bundles.get(ctx, "", selection)
	if err != nil {
		return nil, err
	}
	anchors := sets.New[string]()
	found := false
	for _, bundle := range *set {
		if selector.Matches(labels.Set(bundle.Labels)) {
			found = true
			anchors.Insert(certificatesIn(bundle.Spec.TrustBundle)...)
		}
	}
	if !found && !ptr.Deref(source.Optional, false) {
		return nil, fmt.Errorf(missing+"; create one, or mark the source optional", selection.Name)
	}
	return []byte(strings.Join(sets.List(anchors), "")), nil
}

// certificatesIn returns the PEM blocks of certificates, without headers or text between them.
func certificatesIn(text string) (blocks []string) {
	for block, rest := pem.Decode([]byte(text)); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			blocks = append(blocks, string(pem.EncodeToMemory(&pem.Block{Type: block.Type, Bytes: block.Bytes})))
		}
	}
	return blocks
}
