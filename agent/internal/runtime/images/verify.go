package images

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/distribution/reference"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/klog/v2"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"deckhand/agent/internal/runtime/pullrecords"
)

// A Verifier keeps pods from using an image that was pulled with another pod's
// credentials, unless they have such credentials too. It implements
// imagePullCredentialsVerificationPolicy, as the kubelet's image pull manager does. A
// nil Verifier lets every pod use every image.
type Verifier struct {
	Policy    kubeletv1beta1.ImagePullCredentialsVerificationPolicy
	Allowlist []string
	Records   *pullrecords.Store
	Service   cri.ImageServiceClient
}

// Start loads the pull records, merges those inherited from a kubelet, and finishes the
// intents of pulls that a crash cut off. It must come before the first pod.
func (v *Verifier) Start(ctx context.Context, inherited pullrecords.Contents) error {
	if err := v.Records.Load(ctx); err != nil {
		return err
	}
	present, err := v.present(ctx)
	if err != nil {
		return fmt.Errorf("list images: %w", err)
	}
	for _, record := range inherited.Records {
		if slices.Contains(present, record.Image) {
			err = errors.Join(err, v.Records.Merge(record))
		}
	}
	own := v.Records.Contents().Intents // Switching back copies these to the kubelet, which drops what they say was preloaded.
	for _, intent := range inherited.Intents {
		if !slices.ContainsFunc(own, func(i pullrecords.Intent) bool { return i.Image == intent.Image }) {
			err = errors.Join(err, v.recordUnknownPull(ctx, intent))
		}
	}
	if err != nil {
		return fmt.Errorf("take over the records of pulled images: %w", err)
	}
	_, intents := v.Records.Lookup("")
	for intentID, intent := range intents {
		v.finishIntent(ctx, intentID, v.recordUnknownPull(ctx, intent))
	}
	v.prune(ctx)
	return nil
}

func (v *Verifier) present(ctx context.Context) (ids []string, err error) {
	list, err := v.Service.ListImages(ctx, &cri.ListImagesRequest{})
	for _, image := range list.GetImages() {
		ids = append(ids, image.GetId())
	}
	return ids, err
}

func (v *Verifier) prune(ctx context.Context) {
	if err := v.Records.Prune(func() ([]string, error) { return v.present(ctx) }); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot drop the records of removed images")
	}
}

// idOf returns "" for an image that is absent.
func (v *Verifier) idOf(ctx context.Context, image, handler string) (string, error) {
	if image == "" { // A damaged intent.
		return "", nil
	}
	reply, err := v.Service.ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: image, RuntimeHandler: handler}})
	return reply.GetImage().GetId(), err
}

// preloaded reports whether an image is known to have come by other means than a pod's pull.
func (v *Verifier) preloaded(ctx context.Context, id string) bool {
	pulled, intents := v.Records.Lookup(id)
	if pulled {
		return false
	}
	for _, intent := range intents {
		if intent.WasPreloaded(id) {
			continue
		}
		if brought, err := v.idOf(ctx, intent.Image, intent.Handler); err != nil || brought == id {
			return false
		}
	}
	return true
}

// exempt reports whether the policy lets any pod use a preloaded image of this name.
func (v *Verifier) exempt(image string) bool {
	if v.Policy != kubeletv1beta1.NeverVerifyAllowlistedImages {
		return v.Policy != kubeletv1beta1.AlwaysVerify
	}
	names := []string{pullrecords.Repository(image)}
	if full, err := reference.ParseNormalizedNamed(image); err == nil {
		names = append(names, full.Name())
	}
	return slices.ContainsFunc(v.Allowlist, func(pattern string) bool {
		prefix, open := strings.CutSuffix(pattern, "*")
		return slices.ContainsFunc(names, func(name string) bool { return name == pattern || open && strings.HasPrefix(name, prefix) })
	})
}

// allows reports whether a request may use an image without asking its registry.
func (v *Verifier) allows(ctx context.Context, r Request, image *cri.Image, logins func() []Login) bool {
	if v == nil || v.Policy == kubeletv1beta1.NeverVerify {
		return true
	}
	id := image.GetId()
	repository := pullrecords.Repository(r.Image)
	// A pod that has run an image has seen its content already, even if its login is gone.
	ran := slices.ContainsFunc(r.UsedImageRefs, func(ref string) bool { return ref == id || slices.Contains(image.GetRepoDigests(), ref) })
	if ran || v.Records.Allows(id, repository, pullrecords.Credential{}) || v.exempt(r.Image) && v.preloaded(ctx, id) {
		return true
	}
	for _, login := range logins() {
		if v.Records.Allows(id, repository, login.Source) {
			// The match may be a copy of a known Secret, or a new login in one. Record it too.
			if err := v.Records.Allow(id, repository, login.Source); err != nil {
				klog.FromContext(ctx).Error(err, "Cannot update the record of a pulled image", "image", r.Image)
			}
			return true
		}
	}
	return false
}

// A pullFunc pulls an image, and returns its reference and the login that worked.
type pullFunc func() (ref string, _ Login, _ error)

// pullAndRecord runs a pull, and records which credential may use the image. An intent
// is on disk for as long as the outcome is not.
func (v *Verifier) pullAndRecord(ctx context.Context, spec *cri.ImageSpec, pull pullFunc) (string, error) {
	if v == nil {
		ref, _, err := pull()
		return ref, err
	}
	intent := pullrecords.Intent{Image: spec.GetImage(), Handler: spec.GetRuntimeHandler()}
	present, err := v.present(ctx)
	if err != nil {
		return "", fmt.Errorf("list images: %w", err)
	}
	intent.PreloadedIDs = slices.DeleteFunc(present, func(id string) bool { return !v.preloaded(ctx, id) })
	intentID, err := v.Records.AddIntent(intent)
	if err != nil {
		return "", fmt.Errorf("record the pull: %w", err)
	}
	ref, login, err := pull()
	ctx = context.WithoutCancel(ctx)
	if err != nil {
		v.finishIntent(ctx, intentID, v.recordUnknownPull(ctx, intent)) // The image may have arrived despite the error.
		return "", err
	}
	id, err := v.idOf(ctx, ref, intent.Handler)
	// One pod's pull must not take a preloaded image away from the others.
	if err == nil && id != "" && (!intent.WasPreloaded(id) || !v.exempt(intent.Image)) {
		err = v.Records.RecordPull(id, pullrecords.Repository(intent.Image), login.Source, intent.WasPreloaded(id))
		v.prune(ctx)
	}
	v.finishIntent(ctx, intentID, err)
	return ref, nil
}

// recordUnknownPull marks the image of a pull with an unknown outcome as pulled, without
// giving any credential access to it.
func (v *Verifier) recordUnknownPull(ctx context.Context, intent pullrecords.Intent) error {
	id, err := v.idOf(ctx, intent.Image, intent.Handler)
	if err != nil || id == "" || intent.WasPreloaded(id) {
		return err
	}
	return v.Records.Merge(pullrecords.Record{Image: id})
}

// finishIntent removes an intent, unless err says that recording its pull failed. An
// intent that stays keeps its image from counting as preloaded.
func (v *Verifier) finishIntent(ctx context.Context, intentID string, err error) {
	if err == nil {
		err = v.Records.RemoveIntent(intentID)
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot record a pull; pods will have to pull its image again")
	}
}
