package volume

import (
	"context"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// Objects supplies what pods refer to. An absent object matches apierrors.IsNotFound.
type Objects interface {
	Secret(ctx context.Context, pod types.UID, namespace, name string) (*v1.Secret, error)
	ConfigMap(ctx context.Context, pod types.UID, namespace, name string) (*v1.ConfigMap, error)
	// Token returns a token bound to the pod, and when to ask for it again.
	Token(ctx context.Context, pod *v1.Pod, audience string, seconds int64) (authenticationv1.TokenRequestStatus, time.Time, error)
}

// Certificates supplies the certificate sources of projected volumes, in PEM.
type Certificates interface {
	TrustAnchors(context.Context, *v1.ClusterTrustBundleProjection) ([]byte, error)
	// PodCertificate serves the source at an index of a projected volume. It fails until
	// there is a certificate. Each new certificate is announced through the manager's
	// ObjectsChanged.
	PodCertificate(ctx context.Context, pod *v1.Pod, volume string, index int, source *v1.PodCertificateProjection) (key, chain []byte, err error)
}

// A Recorder sends events without blocking.
type Recorder interface {
	Event(about runtime.Object, eventType, reason, message string)
}

// A Resource is one kind of object in the API server. Each call has a deadline.
type Resource[T any] interface {
	Get(ctx context.Context, name string) (*T, error)
	Create(ctx context.Context, value *T) (*T, error)
	Update(ctx context.Context, value *T, subresource ...string) (*T, error)
	Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, subresource ...string) (*T, error)
}

// A Cluster is the API server, as far as volumes need it.
type Cluster struct {
	Claims      func(namespace string) Resource[v1.PersistentVolumeClaim]
	Volumes     Resource[v1.PersistentVolume]
	Drivers     Resource[storagev1.CSIDriver]
	Attachments Resource[storagev1.VolumeAttachment]
	CSINodes    Resource[storagev1.CSINode]
	Nodes       Resource[v1.Node]
}

// maxMessage is how many bytes of a driver's message are kept. They end up in
// memory, in events and in the statuses of pods and claims.
const maxMessage = 2048

// TruncateMessage cuts a driver's message to maxMessage bytes.
func TruncateMessage(message string) string {
	if len(message) <= maxMessage {
		return message
	}
	return strings.ToValidUTF8(message[:maxMessage], "") + "..."
}
