"""Operations that build new logits and borders from `Rows`, quantiles or samples."""
