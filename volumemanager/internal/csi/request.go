package csi

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"deckhand/volumemanager/internal/volume"
)

const (
	keyPrefix = "csi.storage.k8s.io/"
	tokensKey = keyPrefix + "serviceAccount.tokens"
)

// source returns a volume's CSI fields. Those of an inline volume are converted to a
// PersistentVolume's form.
func source(spec *volume.Spec) *v1.CSIPersistentVolumeSource {
	if spec.PV != nil {
		return spec.PV.Spec.CSI
	}
	inline := spec.Source.CSI
	s := &v1.CSIPersistentVolumeSource{FSType: ptr.Deref(inline.FSType, ""), VolumeAttributes: inline.VolumeAttributes}
	if inline.NodePublishSecretRef != nil {
		s.NodePublishSecretRef = &v1.SecretReference{Namespace: spec.Pod.Namespace, Name: inline.NodePublishSecretRef.Name}
	}
	return s
}

// driverSpec returns the spec of the driver's CSIDriver object, or an empty one if there
// is no such object.
func driverSpec(spec *volume.Spec) storagev1.CSIDriverSpec {
	if spec.Driver == nil {
		return storagev1.CSIDriverSpec{}
	}
	return spec.Driver.Spec
}

func (p *Plugin) capability(spec *volume.Spec, s *session) *csipb.VolumeCapability {
	c := &csipb.VolumeCapability{AccessMode: &csipb.VolumeCapability_AccessMode{Mode: accessMode(spec, s)}}
	if spec.Ref.Block {
		c.AccessType = &csipb.VolumeCapability_Block{Block: &csipb.VolumeCapability_BlockVolume{}}
		return c
	}
	mount := &csipb.VolumeCapability_MountVolume{FsType: source(spec).FSType}
	if spec.PV != nil {
		mount.MountFlags = slices.Clone(spec.PV.Spec.MountOptions)
	}
	if spec.MountContext != "" {
		mount.MountFlags = append(mount.MountFlags, `context="`+spec.MountContext+`"`)
	}
	if group := spec.FSGroup(); group != nil && s.capabilities[csipb.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP] {
		mount.VolumeMountGroup = strconv.FormatInt(*group, 10)
	}
	c.AccessType = &csipb.VolumeCapability_Mount{Mount: mount}
	return c
}

func accessMode(spec *volume.Spec, s *session) csipb.VolumeCapability_AccessMode_Mode {
	mode := v1.ReadWriteOnce
	if spec.PV != nil && len(spec.PV.Spec.AccessModes) > 0 {
		mode = spec.PV.Spec.AccessModes[0]
	}
	switch {
	case mode == v1.ReadOnlyMany:
		return csipb.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	case mode == v1.ReadWriteMany:
		return csipb.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	case !s.capabilities[csipb.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER]:
		return csipb.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	case mode == v1.ReadWriteOncePod:
		return csipb.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	}
	return csipb.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
}

// needsFSGroup reports whether the agent has to apply the pod's fsGroup. Otherwise the
// driver does that, or nobody.
func needsFSGroup(spec *volume.Spec, s *session) bool {
	if spec.FSGroup() == nil || spec.Ref.Block || spec.ReadOnly || s.capabilities[csipb.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP] {
		return false
	}
	switch ptr.Deref(driverSpec(spec).FSGroupPolicy, storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy) {
	case storagev1.NoneFSGroupPolicy:
		return false
	case storagev1.FileFSGroupPolicy:
		return true
	default:
		once := func(m v1.PersistentVolumeAccessMode) bool { return m == v1.ReadWriteOnce || m == v1.ReadWriteOncePod }
		return source(spec).FSType != "" && (spec.PV == nil || slices.ContainsFunc(spec.PV.Spec.AccessModes, once))
	}
}

func (p *Plugin) secrets(ctx context.Context, spec *volume.Spec, ref *v1.SecretReference) (map[string]string, error) {
	if ref == nil {
		return nil, nil
	}
	secret, err := p.Objects.Secret(ctx, spec.Ref.Pod, ref.Namespace, ref.Name)
	if err != nil {
		return nil, fmt.Errorf("the driver's secret in namespace %q: %w", ref.Namespace, err)
	}
	values := map[string]string{}
	for key, value := range secret.Data {
		values[key] = string(value)
	}
	return values, nil
}

// publishContext returns the attachment metadata from the volume's VolumeAttachment. It
// fails unless the volume is attached.
func (p *Plugin) publishContext(ctx context.Context, spec *volume.Spec) (map[string]string, error) {
	if !spec.Attachable {
		return nil, nil
	}
	name := p.attachmentID(spec.Ref)
	attachment, err := p.Cluster.Attachments.Get(ctx, name)
	switch {
	case err != nil:
		return nil, fmt.Errorf("read VolumeAttachment %s: %w", name, err)
	case attachment.DeletionTimestamp != nil: // Its status says attached until the detach has ended.
		return nil, fmt.Errorf("VolumeAttachment %s is being deleted; waiting for the volume to be attached again", name)
	case attachment.Status.Attached:
		return attachment.Status.AttachmentMetadata, nil
	case attachment.Status.AttachError != nil:
		return nil, fmt.Errorf("VolumeAttachment %s failed: %s", name, volume.TruncateMessage(attachment.Status.AttachError.Message))
	}
	return nil, fmt.Errorf("VolumeAttachment %s is not attached yet", name)
}

// volumeContext returns a publish call's attributes, with the pod's details and tokens where the driver asks for them.
func (p *Plugin) volumeContext(ctx context.Context, spec *volume.Spec) (map[string]string, error) {
	attributes := map[string]string{}
	maps.Copy(attributes, source(spec).VolumeAttributes)
	// With no cluster a driver cannot ask, and most inline drivers need to be told.
	if ptr.Deref(driverSpec(spec).PodInfoOnMount, p.Cluster == nil) {
		attributes[keyPrefix+"pod.name"] = spec.Pod.Name
		attributes[keyPrefix+"pod.namespace"] = spec.Pod.Namespace
		attributes[keyPrefix+"pod.uid"] = string(spec.Pod.UID)
		attributes[keyPrefix+"serviceAccount.name"] = spec.Pod.Spec.ServiceAccountName
		attributes[keyPrefix+"ephemeral"] = strconv.FormatBool(spec.PV == nil)
	}
	tokens := map[string]authenticationv1.TokenRequestStatus{}
	for _, request := range driverSpec(spec).TokenRequests {
		token, _, err := p.Objects.Token(ctx, spec.Pod, request.Audience, ptr.Deref(request.ExpirationSeconds, 3600))
		if err != nil {
			return nil, err
		}
		tokens[request.Audience] = token
	}
	if len(tokens) > 0 {
		text, err := json.Marshal(tokens)
		if err != nil {
			return nil, err
		}
		attributes[tokensKey] = string(text)
	}
	return attributes, nil
}

// moveTokensToSecrets moves a request's service account tokens to its secrets, which
// drivers do not log. It does so only if the driver reads them there.
func moveTokensToSecrets(spec *volume.Spec, request *csipb.NodePublishVolumeRequest) {
	tokens, has := request.VolumeContext[tokensKey]
	if !has || !ptr.Deref(driverSpec(spec).ServiceAccountTokenInSecrets, false) {
		return
	}
	delete(request.VolumeContext, tokensKey)
	if request.Secrets == nil {
		request.Secrets = map[string]string{}
	}
	request.Secrets[tokensKey] = tokens
}
