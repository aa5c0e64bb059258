"""PCT's training losses."""

from torch import Tensor, nn
from torch.nn import functional

from pointserve.nn.losses import compute_segmentation_loss
from pointserve_partseg.pct.network import PctNetwork

LABEL_SMOOTHING = 0.2


class PctLoss(nn.Module):
    class_weights: Tensor
    allowed: Tensor

    def __init__(self, network: PctNetwork, class_weights: Tensor, allowed: Tensor) -> None:
        """`allowed` is (categories, classes), with 1 where the category has the part."""
        super().__init__()
        self.network = network
        self.register_buffer("class_weights", class_weights)
        self.register_buffer("allowed", allowed)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs, labels = self.network(batch), batch["labels"].flatten()
        logits, losses = outputs["logits"].float(), {}
        if "category" in batch:
            logits = logits - 30 * (1 - batch["category"] @ self.allowed)[:, None]
            losses["category"] = 0.3 * functional.cross_entropy(outputs["categories"].float(), batch["category"])
        if "upright" in outputs:
            losses["upright"] = 0.5 * functional.binary_cross_entropy_with_logits(
                outputs["upright"].float(), batch["upright"]
            )
        if self.network.task == "classify":
            shape_losses = functional.cross_entropy(
                logits, labels, ignore_index=-1, label_smoothing=LABEL_SMOOTHING, reduction="none"
            )
            return {"class": shape_losses.mean()} | losses
        # Logit adjustment, so that the class weights do not bias the network's own logits.
        adjusted_logits = logits.flatten(0, 1) + self.class_weights.log()
        return {"points": compute_segmentation_loss(adjusted_logits, labels, self.class_weights)} | losses
